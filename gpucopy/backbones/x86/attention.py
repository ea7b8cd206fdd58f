"""Attention, a few queries at a time, so that their scores never leave the cache."""

# mypy: disable-error-code="no-untyped-def"

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpucopy.backbones.x86.rounding import Columns, Rows, round_column, round_row
from gpucopy.x86 import threads
from gpucopy.x86.compiling import entry, helper
from gpucopy.x86.product import COLUMNS, ROWS, multiply_shorts
from gpucopy.x86.vectors import WIDTH, as_vector, fma, largest, load, power_of_two, rint, store, total

SERIES = tuple(math.log(2) ** power / math.factorial(power) for power in (4, 3, 2, 1, 0))  # of 2ˣ


class Room(NamedTuple):
    """For one head. Tokens are padded to whole vectors."""

    keys: Columns
    values: Columns
    queries: Rows
    weights: Rows
    mask: np.ndarray  # −∞ on the padding
    transposed: np.ndarray
    scores: np.ndarray
    products: np.ndarray

    @classmethod
    def empty(cls, tokens: int, size: int) -> "Room":
        padded = -(-tokens // WIDTH) * WIDTH
        mask = np.zeros(padded, np.float32)
        mask[tokens:] = -np.inf
        rounded = (
            Columns.empty(padded, size),
            Columns.empty(size, padded),
            Rows.empty(ROWS, size),
            Rows.empty(ROWS, padded),
        )
        products = np.empty((max(len(rounded[0].panels), len(rounded[1].panels)), ROWS, COLUMNS), np.int32)
        return cls(*rounded, mask, np.zeros((size, padded), np.float32), np.empty_like(mask), products)


def attend(heads: Tensor, count: int) -> Tensor:
    """From (images, tokens, 3, heads, 64) queries, keys and values, to the first `count` tokens' results."""
    images, tokens, _, number, size = heads.shape
    result = heads.new_empty((images, count, number, size))
    given, out = heads.contiguous().numpy(), result.numpy()
    threads.share(lambda part: _attend(given, out, part.start, part.stop, Room.empty(tokens, size)), images * number)
    return result


@entry
def _attend(heads, out, start, stop, room):
    for job in range(start, stop):
        image, head = divmod(job, heads.shape[3])
        tokens, count = heads[image], out.shape[1]
        for token in range(len(tokens)):
            round_column(tokens[token, 1, head], room.keys, token, room.queries)
            for dimension in range(len(room.transposed)):
                room.transposed[dimension, token] = tokens[token, 2, head, dimension]
        for dimension in range(len(room.transposed)):
            round_column(room.transposed[dimension], room.values, dimension, room.weights)

        for group in range(0, count, ROWS):
            members = min(ROWS, count - group)
            for row in range(members):
                round_row(tokens[group + row, 0, head], room.queries, row)
            _multiply(room.queries, room.keys, room.products)
            for row in range(members):
                _softmax(room, row)
            _multiply(room.weights, room.values, room.products)
            for row in range(members):
                for at in range(0, len(room.transposed), WIDTH):
                    weighted = _product(room.products, room.values, row, at) * room.weights.steps[row]
                    store(out[image, group + row, head], at, weighted)


@helper
def _multiply(rows, columns, products):
    for panel in range(len(columns.panels)):
        multiply_shorts(columns.panels[panel], rows.words[0], products[panel])


@helper
def _product(products, columns, row, at):
    """In steps of that row."""
    return load(products, (at // COLUMNS * ROWS + row) * COLUMNS + at % COLUMNS) * load(columns.steps, at)


@helper
def _softmax(room, row):
    """From a query's products with the keys, to its rounded weights."""
    scores, scale = room.scores, room.queries.steps[row] / (math.log(2) * math.sqrt(len(room.transposed)))
    peaks, sums = as_vector(-np.inf, np.float32), as_vector(0, np.float32)
    for at in range(0, len(scores), WIDTH):
        part = fma(_product(room.products, room.keys, row, at), scale, load(room.mask, at))
        store(scores, at, part)
        peaks = max(peaks, part)
    peak = largest(peaks)
    for at in range(0, len(scores), WIDTH):
        part = _exp2(load(scores, at) - peak)
        store(scores, at, part)
        sums = sums + part
    round_row(scores, room.weights, row)
    room.weights.steps[row] /= total(sums)


@helper
def _exp2(x):
    """To five digits, for x ≤ 0. It stops short of results whose squares are subnormal, and slow."""
    x = max(as_vector(-60, np.float32), x)
    whole, series = rint(x), as_vector(SERIES[0], np.float32)
    for coefficient in SERIES[1:]:
        series = fma(series, x - whole, coefficient)
    return series * power_of_two(whole)
