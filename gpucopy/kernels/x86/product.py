"""The micro-kernel of an integer matrix product: a few rows times a panel of columns, summed in registers.

    products[r, c] = Σᵢ rows[r, i] · panel[i, c]        for r < ROWS and c < COLUMNS

The blocking and its terms follow Goto and van de Geijn 2008, "Anatomy of high-performance matrix multiplication".
Every array is int32. A word holds four int8 or two int16 values, of consecutive dimensions. The functions that take a
`builder` emit LLVM's instructions at compile time. Reference implementation: `rows @ panel`.
"""

# mypy: disable-error-code="no-untyped-def"

import itertools
import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpucopy.kernels.x86.compiling import INSTRUCTIONS
from gpucopy.kernels.x86.vectors import I64, broadcast, call_llvm

HAS_VNNI = "avx512vnni" in INSTRUCTIONS or "avxvnni" in INSTRUCTIONS

# A register has LANES words, and a row's sums take REGISTERS: in all, 24 of AVX-512's 32, or 12 of AVX2's 16.
LANES, REGISTERS = (16, 4) if "avx512vnni" in INSTRUCTIONS else (8, 2)
ROWS = 6
COLUMNS = LANES * REGISTERS
BLOCK_ROWS = 16 * ROWS  # rows that stay in the cache while every panel passes over them

if HAS_VNNI:  # int8 products are summed straight into 32 bits
    INT8_MAX = 127
    SEGMENT = 2**16
    SEGMENT_MAX_NORM = math.inf
else:
    # Each half of a word sums int8 products in 16 bits over a SEGMENT of dimensions, which is twice as fast as
    # widening every product. A sum may wrap on its way but must end below 2¹⁵.
    INT8_MAX = 90  # two products must not saturate: 2 × (2 × 90) × 90 < 2¹⁵
    SEGMENT = 64
    SEGMENT_MAX_NORM = 178.0  # of each half of a segment. Rounding adds under 3, and (178 + 3)² < 2¹⁵.

_WORDS = ir.VectorType(ir.IntType(32), LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES * 2)
_BYTES = ir.VectorType(ir.IntType(8), LANES * 4)
_CACHE_LINE = 16  # words


def empty_panels(count: int, words: int) -> np.ndarray:
    """int32 (count, words, COLUMNS), starting on a cache line so that no load straddles two."""
    size = count * words * COLUMNS
    memory = np.empty(size + _CACHE_LINE - 1, np.int32)
    start = -memory.ctypes.data // memory.itemsize % _CACHE_LINE
    return memory[start : start + size].reshape(count, words, COLUMNS)


@intrinsic
def multiply_int16(_, panel, first_row, products):
    """`panel` is (words, COLUMNS) and `products` (ROWS, COLUMNS). The other rows follow `first_row` in memory."""

    def emit(context, builder, signature, arguments):
        tile = _RegisterTile(builder, *_arrays(context, builder, signature, arguments))
        sums = tile.zeros()
        tile.accumulate(sums, _add_int16_products, I64(0), tile.words)
        tile.write(sums)

    return types.none(panel, first_row, products), emit


@intrinsic
def multiply_int8(_, panel, first_row, products, offsets):
    """As `multiply_int16`, for a signed panel and unsigned rows. Sums start from `offsets` (segments, COLUMNS)."""

    def emit(context, builder, signature, arguments):
        *operands, initial_sums = _arrays(context, builder, signature, arguments)
        tile = _RegisterTile(builder, *operands)
        sums, totals = tile.zeros(), tile.zeros()
        segment_words = I64(SEGMENT // 4)
        with cgutils.for_range_slice(builder, I64(0), tile.words, segment_words) as (start, segment):
            for (_, register), variable in sums.items():
                builder.store(tile.load(initial_sums, segment, register), variable)
            stop = call_llvm(builder, "smin.i64", I64, builder.add(start, segment_words), tile.words)
            tile.accumulate(sums, _add_int8_products, start, stop)
            for position, total in totals.items():
                segment_sum = builder.load(sums[position])
                if not HAS_VNNI:  # add the two 16-bit halves of each word
                    segment_sum = _multiply_int16_pairs(builder, segment_sum, _SHORTS(1))
                builder.store(builder.add(builder.load(total), segment_sum), total)
        tile.write(totals)

    return types.none(panel, first_row, products, offsets), emit


def _arrays(context, builder, signature, arguments):
    typed = zip(signature.args, arguments, strict=True)
    return [context.make_array(array_type)(context, builder, value) for array_type, value in typed]


class _RegisterTile:
    """Emits the code that sums (ROWS, COLUMNS) products. Sums are vector variables, by (row, register)."""

    def __init__(self, builder, panel, first_row, products):
        self.builder = builder
        self.panel, self.first_row, self.products = panel, first_row, products
        self.words = first_row.nitems

    def zeros(self):
        positions = itertools.product(range(ROWS), range(REGISTERS))
        return {position: cgutils.alloca_once_value(self.builder, _WORDS(None)) for position in positions}

    def load(self, array, line, register):
        return self.builder.load(self._address(array, line, register), align=1)

    def accumulate(self, sums, add_products, start, stop):
        """Over the words from `start` to `stop`."""
        builder = self.builder
        with cgutils.for_range(builder, stop, start) as word:
            columns = [self.load(self.panel, word.index, register) for register in range(REGISTERS)]
            for row in range(ROWS):
                offset = builder.add(builder.mul(self.words, I64(row)), word.index)
                row_word = builder.load(builder.gep(self.first_row.data, [offset]))
                repeated = broadcast(builder, row_word, LANES)
                for register, column in enumerate(columns):
                    variable = sums[row, register]
                    builder.store(add_products(builder, builder.load(variable), repeated, column), variable)

    def write(self, sums):
        for (row, register), variable in sums.items():
            self.builder.store(self.builder.load(variable), self._address(self.products, I64(row), register), align=1)

    def _address(self, array, line, register):
        """Of array[line, register × LANES], for an array with COLUMNS columns."""
        offset = self.builder.add(self.builder.mul(line, I64(COLUMNS)), I64(register * LANES))
        return self.builder.bitcast(self.builder.gep(array.data, [offset]), _WORDS.as_pointer())


def _multiply_int16_pairs(builder, left, right):
    """In each word, left[0] · right[0] + left[1] · right[1]."""
    left, right = builder.bitcast(left, _SHORTS), builder.bitcast(right, _SHORTS)
    return call_llvm(builder, "x86.avx2.pmadd.wd", _WORDS, left, right)


def _add_int16_products(builder, sums, left, right):
    if HAS_VNNI:
        return call_llvm(builder, f"x86.avx512.vpdpwssd.{32 * LANES}", _WORDS, sums, left, right)
    return builder.add(sums, _multiply_int16_pairs(builder, left, right))


def _add_int8_products(builder, sums, unsigned, signed):
    if HAS_VNNI:
        return call_llvm(builder, f"x86.avx512.vpdpbusd.{32 * LANES}", _WORDS, sums, unsigned, signed)
    unsigned, signed = builder.bitcast(unsigned, _BYTES), builder.bitcast(signed, _BYTES)
    pair_sums = call_llvm(builder, "x86.avx2.pmadd.ub.sw", _SHORTS, unsigned, signed)
    return builder.bitcast(builder.add(builder.bitcast(sums, _SHORTS), pair_sums), _WORDS)
