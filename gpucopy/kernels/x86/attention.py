"""Scaled dot-product attention (Vaswani et al. 2017, equation 1), with both products in int16.

    result = softmax(Q Kᵀ / √d) V

It takes a few queries at a time, so that their scores never leave the cache.
Reference implementation: `backbones.dinov2.Attention`.
"""

# mypy: disable-error-code="no-untyped-def"

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpucopy.kernels.x86 import threads
from gpucopy.kernels.x86.compiling import inlined, kernel
from gpucopy.kernels.x86.int16 import Columns, Rows, quantise_column, quantise_row
from gpucopy.kernels.x86.product import COLUMNS, ROWS, multiply_int16
from gpucopy.kernels.x86.vectors import (
    WIDTH,
    as_vector,
    fma,
    largest,
    load,
    padded_to_vectors,
    power_of_two,
    rint,
    store,
    total,
)

QUERY, KEY, VALUE = range(3)
EXP2_SERIES = tuple(math.log(2) ** power / math.factorial(power) for power in (4, 3, 2, 1, 0))  # Taylor's, of 2ˣ
MIN_EXPONENT = -60  # below it, a weight's square would be subnormal, and slow


class Workspace(NamedTuple):
    """Scratch space for one head of d dimensions. Its tokens are padded to t, a whole number of vectors."""

    keys: Columns  # t of d
    values: Columns  # d of t
    queries: Rows  # ROWS of d
    weights: Rows  # ROWS of t
    mask: np.ndarray  # (t,): 0 on tokens and −∞ on the padding
    transposed_values: np.ndarray  # (d, t)
    scores: np.ndarray  # (t,)
    products: np.ndarray  # (panels, ROWS, COLUMNS)

    @classmethod
    def empty(cls, tokens: int, dimensions: int) -> "Workspace":
        padded = padded_to_vectors(tokens)
        mask = np.zeros(padded, np.float32)
        mask[tokens:] = -np.inf
        panels = math.ceil(max(padded, dimensions) / COLUMNS)
        return cls(
            keys=Columns.empty(padded, dimensions),
            values=Columns.empty(dimensions, padded),
            queries=Rows.empty(ROWS, dimensions),
            weights=Rows.empty(ROWS, padded),
            mask=mask,
            transposed_values=np.zeros((dimensions, padded), np.float32),
            scores=np.empty(padded, np.float32),
            products=np.empty((panels, ROWS, COLUMNS), np.int32),
        )


def attend(heads: Tensor, count: int) -> Tensor:
    """Queries, keys and values (images, tokens, 3, heads, d) to the first tokens' results (images, count, heads, d)."""
    images, tokens, _, head_count, dimensions = heads.shape
    result = heads.new_empty((images, count, head_count, dimensions))
    given, out = heads.contiguous().numpy(), result.numpy()

    def work(part: slice) -> None:
        _attend(given, out, part.start, part.stop, Workspace.empty(tokens, dimensions))

    threads.parallel_for(work, images * head_count)
    return result


@kernel
def _attend(heads, out, start, stop, space):
    """`start` and `stop` count the heads of all images."""
    count, dimensions = out.shape[1], out.shape[3]
    for number in range(start, stop):
        image, head = divmod(number, heads.shape[3])
        tokens = heads[image]
        for token in range(len(tokens)):
            quantise_column(tokens[token, KEY, head], space.keys, token, space.queries)
            for dimension in range(dimensions):
                space.transposed_values[dimension, token] = tokens[token, VALUE, head, dimension]
        for dimension in range(dimensions):
            quantise_column(space.transposed_values[dimension], space.values, dimension, space.weights)

        for first in range(0, count, ROWS):
            rows = min(ROWS, count - first)
            for row in range(rows):
                quantise_row(tokens[first + row, QUERY, head], space.queries, row)
            _multiply(space.queries, space.keys, space.products)
            for row in range(rows):
                _softmax(space, row)
            _multiply(space.weights, space.values, space.products)
            for row in range(rows):
                for offset in range(0, dimensions, WIDTH):
                    weighted = _load_products(space.products, space.values, row, offset) * space.weights.scales[row]
                    store(out[image, first + row, head], offset, weighted)


@inlined
def _multiply(rows, columns, products):
    for panel in range(len(columns.panels)):
        multiply_int16(columns.panels[panel], rows.words[0], products[panel])


@inlined
def _load_products(products, columns, row, column):
    """A row's products with 16 columns, times the columns' scales but not yet the row's."""
    panel, lane = column // COLUMNS, column % COLUMNS
    return load(products, (panel * ROWS + row) * COLUMNS + lane) * load(columns.scales, column)


@inlined
def _softmax(space, row):
    """From a query's products with the keys to its quantised weights, by eˣ = 2^(x / ln 2)."""
    scores = space.scores
    dimensions = len(space.transposed_values)
    scale = space.queries.scales[row] / (math.log(2) * math.sqrt(dimensions))

    peaks = as_vector(-np.inf, np.float32)
    for offset in range(0, len(scores), WIDTH):
        part = fma(_load_products(space.products, space.keys, row, offset), scale, load(space.mask, offset))
        store(scores, offset, part)
        peaks = max(peaks, part)
    peak = largest(peaks)

    sums = as_vector(0, np.float32)
    for offset in range(0, len(scores), WIDTH):
        part = _exp2(load(scores, offset) - peak)
        store(scores, offset, part)
        sums = sums + part
    quantise_row(scores, space.weights, row)
    space.weights.scales[row] /= total(sums)


@inlined
def _exp2(x):
    """2ˣ = 2ⁿ · 2^(x − n) for x ≤ 0, with n the nearest whole number. Horner's rule gives five digits."""
    x = max(as_vector(MIN_EXPONENT, np.float32), x)
    whole = rint(x)
    series = as_vector(EXP2_SERIES[0], np.float32)
    for coefficient in EXP2_SERIES[1:]:
        series = fma(series, x - whole, coefficient)
    return series * power_of_two(whole)
