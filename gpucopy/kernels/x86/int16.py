"""Symmetric int16 quantisation with a scale for each vector ("vector-wise" in Dettmers et al. 2022, LLM.int8()).

    scale = max(‖x‖ / MAX_NORM, max|xᵢ| / INT16_MAX)        x ≈ scale · round(x / scale)

By Cauchy–Schwarz, the product of any two such vectors fits 32 bits. The error is about that of float16.
"""

# mypy: disable-error-code="no-untyped-def"

import math
from typing import NamedTuple

import numpy as np

from gpucopy.kernels.x86.compiling import inlined
from gpucopy.kernels.x86.product import COLUMNS, empty_panels
from gpucopy.kernels.x86.vectors import WIDTH, as_vector, fma, largest, load, rint, store, total

INT16_MAX = 32_766  # one short of the type's, for the rounding of 1 / scale
MAX_NORM = 46_200  # √2³¹, less what rounding adds in up to 2¹⁶ dimensions
MIN_SCALE = 1e-30  # for a vector of zeros


class Rows(NamedTuple):
    """The left operand of `multiply_int16`."""

    values: np.ndarray  # int16 (count, d)
    words: np.ndarray  # the same memory as int32 (count, d / 2)
    scales: np.ndarray  # float32 (count,)

    @classmethod
    def empty(cls, count: int, dimensions: int) -> "Rows":
        values = np.empty((count, dimensions), np.int16)
        return cls(values, values.view(np.int32), np.empty(count, np.float32))


class Columns(NamedTuple):
    """The right operand of `multiply_int16`."""

    panels: np.ndarray  # int32 (panels, d / 2, COLUMNS)
    scales: np.ndarray  # float32 (panels × COLUMNS,)

    @classmethod
    def empty(cls, count: int, dimensions: int) -> "Columns":
        panels = empty_panels(math.ceil(count / COLUMNS), dimensions // 2)
        return cls(panels, np.zeros(len(panels) * COLUMNS, np.float32))


@inlined
def quantise_row(vector, rows, row):
    """Write a float32 vector (d,) to this row of `rows`."""
    zero = squares = peaks = as_vector(0, np.float32)
    for offset in range(0, len(vector), WIDTH):
        part = load(vector, offset)
        squares = fma(part, part, squares)
        peaks = max(peaks, max(part, zero - part))
    norm = np.sqrt(total(squares))
    nan_if_not_finite = 0 * norm  # the scale carries a NaN or an infinity into the result
    scale = np.float32(max(norm * (1 / MAX_NORM), largest(peaks) * (1 / INT16_MAX), MIN_SCALE) + nan_if_not_finite)
    rows.scales[row] = scale
    for offset in range(0, len(vector), WIDTH):
        store(rows.values[row], offset, rint(load(vector, offset) * (np.float32(1) / scale)))


@inlined
def quantise_column(vector, columns, column, scratch):
    """Write a float32 vector (d,) to this column of `columns`. It overwrites the first of the `scratch` rows."""
    quantise_row(vector, scratch, 0)
    panel = columns.panels[column // COLUMNS]
    lane = np.uint64(column % COLUMNS)  # unsigned, as Numba tests a signed index for wrapping around
    for word in range(len(panel)):
        panel[word, lane] = scratch.words[0, word]
    columns.scales[column] = scratch.scales[0]
