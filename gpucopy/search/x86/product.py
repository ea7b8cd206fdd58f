"""The int8 product of a few rows with a panel of queries, summed in registers."""

# mypy: disable-error-code="no-untyped-def"

import itertools
import math

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpucopy.hardware import jit_instructions
from gpucopy.search.x86.vectors import I64, call, spread

# The sums take 12 of AVX2's 16 registers, or 24 of AVX-512's 32.
LANES, REGISTERS = (16, 4) if "avx512vnni" in jit_instructions() else (8, 2)
ROWS, QUERIES = 6, LANES * REGISTERS

# Without VNNI, each half of a 32-bit lane sums in 16 bits for a STRETCH of dimensions: twice as fast as widening every
# product. Two products must not saturate, which bounds the LEVELS. A sum may wrap on its way but must end below 2¹⁵,
# so each half of a stretch has a norm of at most LENGTH levels, and rounding adds under 3.
HAS_VNNI = bool({"avx512vnni", "avxvnni"} & jit_instructions())
LEVELS, STRETCH, LENGTH = (127, 2**16, math.inf) if HAS_VNNI else (90, 64, 178.0)

_WORDS, _HALVES, _BYTES = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (32, 16, 8))


def _add_products(builder, sums, unsigned, signed):
    """Each lane of `sums` takes in the products of its four bytes."""
    if HAS_VNNI:
        return call(builder, f"x86.avx512.vpdpbusd.{32 * LANES}", _WORDS, sums, unsigned, signed)
    pairs = call(
        builder, "x86.avx2.pmadd.ub.sw", _HALVES, *(builder.bitcast(each, _BYTES) for each in (unsigned, signed))
    )
    return builder.bitcast(builder.add(builder.bitcast(sums, _HALVES), pairs), _WORDS)


def _widen(builder, sums):
    return sums if HAS_VNNI else call(builder, "x86.avx2.pmadd.wd", _WORDS, builder.bitcast(sums, _HALVES), _HALVES(1))


@intrinsic
def multiply(_, panel, offsets, group, products):
    """Fill `products`, (ROWS, QUERIES). All four arrays are int32, and a word holds the levels of four dimensions.

    `panel` is (words, QUERIES), signed. `group` is the first of ROWS rows of words, unsigned: each level + LEVELS.
    `offsets` is (stretches, QUERIES), and starts each stretch's sums so as to take that excess off.
    """

    def emit(context, builder, signature, arguments):
        panel, offsets, group, products = (
            context.make_array(kind)(context, builder, each)
            for kind, each in zip(signature.args, arguments, strict=True)
        )
        tile, words = list(itertools.product(range(ROWS), range(REGISTERS))), group.nitems
        sums, totals = ({at: cgutils.alloca_once_value(builder, _WORDS(None)) for at in tile} for _ in range(2))

        def address(array, line, register):
            at = builder.add(builder.mul(line, I64(QUERIES)), I64(register * LANES))
            return builder.bitcast(builder.gep(array.data, [at]), _WORDS.as_pointer())

        with cgutils.for_range_slice(builder, I64(0), words, I64(STRETCH // 4)) as (start, stretch):
            for row, register in tile:
                builder.store(builder.load(address(offsets, stretch, register), align=1), sums[row, register])
            stop = call(builder, "smin.i64", I64, builder.add(start, I64(STRETCH // 4)), words)
            with cgutils.for_range(builder, stop, start) as word:
                queries = [builder.load(address(panel, word.index, register), align=1) for register in range(REGISTERS)]
                for row, register in tile:
                    at = builder.add(builder.mul(words, I64(row)), word.index)
                    levels, place = (
                        spread(builder, builder.load(builder.gep(group.data, [at])), LANES),
                        sums[row, register],
                    )
                    builder.store(_add_products(builder, builder.load(place), levels, queries[register]), place)
            for at in tile:
                builder.store(
                    builder.add(builder.load(totals[at]), _widen(builder, builder.load(sums[at]))), totals[at]
                )
        for row, register in tile:
            builder.store(builder.load(totals[row, register]), address(products, I64(row), register), align=1)

    return types.none(panel, offsets, group, products), emit
