"""Symmetric int8 quantisation of centred points, each with its own scale and its measured error.

    scale = max|xᵢ| / INT8_MAX        x̂ = scale · round(x / scale)        error ≥ ‖x − x̂‖

Without VNNI the scale may be larger, to keep the 16-bit sums of `product` from overflowing.
"""

# mypy: disable-error-code="no-untyped-def"

import math
from typing import NamedTuple

import numpy as np

from gpucopy.kernels.x86.compiling import inlined
from gpucopy.kernels.x86.product import (
    BLOCK_ROWS,
    COLUMNS,
    HAS_VNNI,
    INT8_MAX,
    SEGMENT,
    SEGMENT_MAX_NORM,
    empty_panels,
)
from gpucopy.kernels.x86.vectors import (
    WIDTH,
    as_vector,
    fma,
    largest,
    load,
    load_padded,
    padded_to_vectors,
    rint,
    store,
    total,
)

EPSILON = 2.0**-23  # of float32
MAX_SQUARED_NORM = 1e32  # above it, a sum of such squares could overflow float32
MIN_SCALE = 1e-14  # its square is still a normal float32
UNDERFLOW_ERROR = 1e-16  # of a norm, from squares too small for float32
CENTRE_SAMPLE = 27  # rows, of which three rounds of medians of three give the centre
SCALE, SQUARE, RADIUS = range(3)  # the terms that the bound needs of each point
LOW_HALF = np.array([1, 1, 0, 0] * (WIDTH // 4), np.float32)  # the dimensions that a word sums in its low 16 bits


class RowBlock(NamedTuple):
    """Quantised rows, and scratch space to quantise them. Dimensions are padded to d, a whole number of vectors."""

    values: np.ndarray  # uint8 (BLOCK_ROWS, d), each with INT8_MAX added: the instruction wants one side unsigned
    words: np.ndarray  # the same memory as int32 (BLOCK_ROWS, d / 4)
    terms: np.ndarray  # (BLOCK_ROWS, 3): the scale, a lower bound of ‖x̂‖², and an upper bound of ‖x − x̂‖
    sample: np.ndarray  # (CENTRE_SAMPLE, d); after `find_centre`, its first row is the centre
    centred: np.ndarray  # (d,): the point that is being quantised

    @classmethod
    def empty(cls, dimensions: int, dtype: np.dtype) -> "RowBlock":
        padded = padded_to_vectors(dimensions)
        values = np.empty((BLOCK_ROWS, padded), np.uint8)
        return cls(
            values=values,
            words=values.view(np.int32),
            terms=np.zeros((BLOCK_ROWS, 3), np.float32),
            sample=np.empty((CENTRE_SAMPLE, padded), dtype),
            centred=np.empty(padded, np.float32),
        )


class QueryPanels(NamedTuple):
    """Quantised queries, one to a column, as `multiply_int8` takes them."""

    words: np.ndarray  # (panels, d / 4, COLUMNS)
    offsets: np.ndarray  # (panels, segments, COLUMNS): they cancel the INT8_MAX that was added to the rows
    terms: np.ndarray  # (panels, 3, COLUMNS): 2 × scale, −‖q̂‖², and the search radius plus ‖q − q̂‖
    errors: np.ndarray  # (queries,): ‖q − q̂‖

    @classmethod
    def empty(cls, count: int, dimensions: int) -> "QueryPanels":
        panels = math.ceil(count / COLUMNS)
        padded = padded_to_vectors(dimensions)
        offsets = np.empty((panels, math.ceil(padded / SEGMENT), COLUMNS), np.int32)
        terms = np.empty((panels, 3, COLUMNS), np.float32)
        terms[-1] = np.nan  # so that no row passes in the last panel's unused columns
        return cls(empty_panels(panels, padded // 4), offsets, terms, np.empty(count))


@inlined
def find_centre(points, block):
    """An approximate median of each dimension, so that outliers do not drag the centre away from the bulk."""
    sample = block.sample
    for offset in range(0, sample.shape[1], WIDTH):
        for row in range(CENTRE_SAMPLE):
            store(sample[row], offset, load_padded(points[row * len(points) // CENTRE_SAMPLE], offset))
        for count in 9, 3, 1:
            for row in range(count):
                first = load(sample[row], offset)
                second = load(sample[row + count], offset)
                third = load(sample[row + 2 * count], offset)
                median = min(max(third, min(first, second)), max(first, second))
                store(sample[row], offset, median)


@inlined
def quantise_point(point, block, row):
    """Centre a point and write it to this row of the block. False if float32 cannot square it."""
    centred = block.centred
    zero = peaks = as_vector(0, np.float32)
    squared_norm = np.float32(0)
    largest_half = np.float32(0)  # the largest squared norm of half a segment
    for start in range(0, len(centred), SEGMENT):
        squares = zero
        for offset in range(start, min(start + SEGMENT, len(centred)), WIDTH):
            part = as_vector(load_padded(point, offset) - load(block.sample, offset), np.float32)
            store(centred, offset, part)
            squares = fma(part, part, squares)
            peaks = max(peaks, max(part, zero - part))
        both_halves = total(squares)
        low_half = total(squares * load(LOW_HALF, 0))
        largest_half = max(largest_half, low_half, both_halves - low_half)
        squared_norm += both_halves
    if not squared_norm < MAX_SQUARED_NORM:
        return False

    scale_for_values = largest(peaks) * (1 / INT8_MAX)
    scale_for_sums = np.sqrt(largest_half) * (1 / SEGMENT_MAX_NORM)
    scale = np.float32(max(scale_for_values, scale_for_sums, MIN_SCALE))
    squares = squared_errors = zero
    for offset in range(0, len(centred), WIDTH):
        quantised = rint(load(centred, offset) * (1 / scale))
        store(block.values[row], offset, quantised + INT8_MAX)
        error = fma(quantised, -scale, load(centred, offset))
        squares = fma(quantised, quantised, squares)
        squared_errors = fma(error, error, squared_errors)

    noise = (len(point) + 32) * EPSILON  # ν in docs/search.md
    centring_error = 4 * EPSILON * np.sqrt(squared_norm)
    terms = block.terms[row]
    terms[SCALE] = scale
    terms[SQUARE] = (1 - 2 * noise) * total(squares) * scale * scale
    terms[RADIUS] = (1 + noise) * np.sqrt(total(squared_errors)) + centring_error + UNDERFLOW_ERROR
    return True


@inlined
def pack_query(block, panels, query):
    """Move the block's first point to this query's column, as signed values."""
    panel, lane = query // COLUMNS, query % COLUMNS
    values = block.values[0]
    for segment in range(panels.offsets.shape[1]):
        segment_sum = low_sum = 0
        for offset in range(segment * SEGMENT, min((segment + 1) * SEGMENT, len(values)), WIDTH):
            signed = as_vector(load(values, offset), np.float32) - INT8_MAX
            store(values, offset, signed)
            segment_sum += int(total(signed))
            low_sum += int(total(signed * load(LOW_HALF, 0)))
        # q·x = q·(x + INT8_MAX) − INT8_MAX · Σ qᵢ
        if HAS_VNNI:
            panels.offsets[panel, segment, lane] = -INT8_MAX * segment_sum
        else:  # each 16-bit half of the word has a sum of its own
            low_offset = -INT8_MAX * low_sum
            high_offset = -INT8_MAX * (segment_sum - low_sum)
            panels.offsets[panel, segment, lane] = (high_offset << 16) | (low_offset & 0xFFFF)
    for word in range(block.words.shape[1]):
        panels.words[panel, word, lane] = block.words[0, word]
    panels.terms[panel, SCALE, lane] = 2 * block.terms[0, SCALE]
    panels.terms[panel, SQUARE, lane] = -block.terms[0, SQUARE]
    panels.errors[query] = block.terms[0, RADIUS]
