"""Vectors as int16 levels, each with a step of its own, so that any two have a product that just fits 32 bits.

The error is about that of float16.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import numpy as np

from gpucopy.x86.compiling import helper
from gpucopy.x86.product import COLUMNS, empty_panels
from gpucopy.x86.vectors import WIDTH, as_vector, fma, largest, load, rint, store, total

LEVELS = 32_766
LENGTH = 46_200  # of a vector, in levels: √2³¹, less what rounding adds in up to 2¹⁶ dimensions


class Rows(NamedTuple):
    levels: np.ndarray
    words: np.ndarray  # the same memory
    steps: np.ndarray

    @classmethod
    def empty(cls, count: int, dimensions: int) -> "Rows":
        levels = np.empty((count, dimensions), np.int16)
        return cls(levels, levels.view(np.int32), np.empty(count, np.float32))


class Columns(NamedTuple):
    panels: np.ndarray
    steps: np.ndarray

    @classmethod
    def empty(cls, count: int, dimensions: int) -> "Columns":
        panels = empty_panels(-(-count // COLUMNS), dimensions // 2)
        return cls(panels, np.zeros(len(panels) * COLUMNS, np.float32))


@helper
def round_row(values, rows, row):
    """The step carries a NaN or an infinity into the result."""
    zero = squares = peak = as_vector(0, np.float32)
    for at in range(0, len(values), WIDTH):
        part = load(values, at)
        squares, peak = fma(part, part, squares), max(peak, max(part, zero - part))
    length = np.sqrt(total(squares))
    step = rows.steps[row] = np.float32(max(length * (1 / LENGTH), largest(peak) * (1 / LEVELS), 1e-30) + 0 * length)
    for at in range(0, len(values), WIDTH):
        store(rows.levels[row], at, rint(load(values, at) * (np.float32(1) / step)))


@helper
def round_column(values, columns, column, spare):
    """By way of the first of the `spare` rows."""
    round_row(values, spare, 0)
    panel, lane = columns.panels[column // COLUMNS], np.uint64(column % COLUMNS)
    for word in range(len(panel)):
        panel[word, lane] = spare.words[0, word]
    columns.steps[column] = spare.steps[0]
