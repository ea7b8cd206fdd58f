"""Integer products of a few rows with a panel of columns, summed in registers.

Every array is int32. A word holds four bytes or two shorts, of consecutive dimensions.
"""

# mypy: disable-error-code="no-untyped-def"

import itertools
import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpucopy.hardware import has_vnni, jit_instructions
from gpucopy.x86.vectors import I64, call, spread

# The sums take 12 of AVX2's 16 registers, or 24 of AVX-512's 32.
LANES, REGISTERS = (16, 4) if "avx512vnni" in jit_instructions() else (8, 2)
ROWS, COLUMNS = 6, LANES * REGISTERS
RUN = 16 * ROWS  # rows that stay in the cache while every panel passes over them

# Without VNNI, each half of a lane sums bytes' products in 16 bits for a STRETCH of dimensions, which is twice as fast
# as widening each. Two products must not saturate, which bounds the LEVELS. A sum may wrap on its way but must end
# below 2¹⁵, so each half of a stretch has a norm of at most LENGTH levels, to which rounding adds under 3.
HAS_VNNI = has_vnni()
LEVELS, STRETCH, LENGTH = (127, 2**16, math.inf) if HAS_VNNI else (90, 64, 178.0)

_WORDS, _SHORTS, _BYTES = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (32, 16, 8))


def empty_panels(count: int, words: int) -> np.ndarray:
    """They start on a cache line, which no load then straddles."""
    spacious = np.empty(count * words * COLUMNS + 15, np.int32)
    start = -spacious.ctypes.data // 4 % 16
    return spacious[start : start + len(spacious) - 15].reshape(count, words, COLUMNS)


def _pairwise(builder, left, right):
    return call(builder, "x86.avx2.pmadd.wd", _WORDS, builder.bitcast(left, _SHORTS), builder.bitcast(right, _SHORTS))


def _add_shorts(builder, sums, left, right):
    if HAS_VNNI:
        return call(builder, f"x86.avx512.vpdpwssd.{32 * LANES}", _WORDS, sums, left, right)
    return builder.add(sums, _pairwise(builder, left, right))


def _add_bytes(builder, sums, unsigned, signed):
    if HAS_VNNI:
        return call(builder, f"x86.avx512.vpdpbusd.{32 * LANES}", _WORDS, sums, unsigned, signed)
    operands = (builder.bitcast(each, _BYTES) for each in (unsigned, signed))
    pairs = call(builder, "x86.avx2.pmadd.ub.sw", _SHORTS, *operands)
    return builder.bitcast(builder.add(builder.bitcast(sums, _SHORTS), pairs), _WORDS)


class _Tile:
    """Emits the sums of (ROWS, COLUMNS) products. `panel` is (words, COLUMNS); `group` is the first of the rows."""

    PLACES = tuple(itertools.product(range(ROWS), range(REGISTERS)))

    def __init__(self, context, builder, signature, arguments):
        pairs = zip(signature.args, arguments, strict=True)
        arrays = (context.make_array(kind)(context, builder, value) for kind, value in pairs)
        self.panel, self.group, self.products, *self.rest = arrays
        self.builder, self.words = builder, self.group.nitems

    def zeros(self):
        return {place: cgutils.alloca_once_value(self.builder, _WORDS(None)) for place in self.PLACES}

    def address(self, array, line, register):
        at = self.builder.add(self.builder.mul(line, I64(COLUMNS)), I64(register * LANES))
        return self.builder.bitcast(self.builder.gep(array.data, [at]), _WORDS.as_pointer())

    def accumulate(self, sums, add, start, stop):
        builder = self.builder
        with cgutils.for_range(builder, stop, start) as word:
            columns = [builder.load(self.address(self.panel, word.index, each), align=1) for each in range(REGISTERS)]
            for row in range(ROWS):
                at = builder.add(builder.mul(self.words, I64(row)), word.index)
                values = spread(builder, builder.load(builder.gep(self.group.data, [at])), LANES)
                for register, column in enumerate(columns):
                    place = sums[row, register]
                    builder.store(add(builder, builder.load(place), values, column), place)

    def write(self, sums):
        for (row, register), place in sums.items():
            self.builder.store(self.builder.load(place), self.address(self.products, I64(row), register), align=1)


@intrinsic
def multiply_shorts(_, panel, group, products):
    def emit(*site):
        tile = _Tile(*site)
        sums = tile.zeros()
        tile.accumulate(sums, _add_shorts, I64(0), tile.words)
        tile.write(sums)

    return types.none(panel, group, products), emit


@intrinsic
def multiply_bytes(_, panel, group, products, offsets):
    """The panel is signed, and the rows unsigned. Each stretch's sums start from `offsets`: (stretches, COLUMNS)."""

    def emit(*site):
        tile = _Tile(*site)
        builder, sums, totals = tile.builder, tile.zeros(), tile.zeros()
        with cgutils.for_range_slice(builder, I64(0), tile.words, I64(STRETCH // 4)) as (start, stretch):
            for (_, register), place in sums.items():
                builder.store(builder.load(tile.address(*tile.rest, stretch, register), align=1), place)
            stop = call(builder, "smin.i64", I64, builder.add(start, I64(STRETCH // 4)), tile.words)
            tile.accumulate(sums, _add_bytes, start, stop)
            for place, total in totals.items():
                part = builder.load(sums[place])
                part = part if HAS_VNNI else _pairwise(builder, part, _SHORTS(1))
                builder.store(builder.add(builder.load(total), part), total)
        tile.write(totals)

    return types.none(panel, group, products, offsets), emit
