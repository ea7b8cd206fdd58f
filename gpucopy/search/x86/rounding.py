"""Points as int8 levels, each with its own step and its measured error."""

# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import numpy as np

from gpucopy.x86.compiling import helper
from gpucopy.x86.product import COLUMNS, HAS_VNNI, LENGTH, LEVELS, RUN, STRETCH, empty_panels
from gpucopy.x86.vectors import WIDTH, as_vector, fma, largest, load, load_padded, rint, store, total

EPSILON = 2.0**-23
STEP, SQUARE, MARGIN = range(3)  # a point's terms: x̂ = step × levels, ‖x̂‖² from below, and ‖x − x̂‖ from above
LOW_HALVES = np.array([1, 1, 0, 0] * (WIDTH // 4), np.float32)  # the dimensions that a lane sums in its low 16 bits


class Run(NamedTuple):
    """Rounded rows, and room to round them. Dimensions are padded to whole vectors."""

    levels: np.ndarray  # each + LEVELS
    words: np.ndarray  # the same memory
    terms: np.ndarray
    sample: np.ndarray  # of the rows, with their centre first
    centred: np.ndarray

    @classmethod
    def like(cls, points: np.ndarray) -> "Run":
        padded = -(-points.shape[1] // WIDTH) * WIDTH
        levels, terms = np.empty((RUN, padded), np.uint8), np.zeros((RUN, 3), np.float32)
        sample, centred = np.empty((27, padded), points.dtype), np.empty(padded, np.float32)
        return cls(levels, levels.view(np.int32), terms, sample, centred)


class Panels(NamedTuple):
    """Rounded queries, as `multiply_bytes` takes them. Their terms are 2 × step, −‖q̂‖², and radius + margin."""

    words: np.ndarray
    offsets: np.ndarray
    terms: np.ndarray

    @classmethod
    def empty(cls, count: int, run: Run) -> "Panels":
        panels, padded = -(-count // COLUMNS), len(run.centred)
        offsets = np.empty((panels, -(-padded // STRETCH), COLUMNS), np.int32)
        terms = np.empty((panels, 3, COLUMNS), np.float32)
        terms[-1] = np.nan  # which nothing passes
        return cls(empty_panels(panels, padded // 4), offsets, terms)


@helper
def find_centre(points, run):
    """Medians of three, so that outliers do not drag it away from the bulk."""
    sample = run.sample
    for at in range(0, sample.shape[1], WIDTH):
        for row in range(27):
            store(sample[row], at, load_padded(points[row * len(points) // 27], at))
        for count in 9, 3, 1:
            for row in range(count):
                first, second = load(sample[row], at), load(sample[row + count], at)
                store(
                    sample[row], at, min(max(load(sample[row + 2 * count], at), min(first, second)), max(first, second))
                )


@helper
def round_point(point, run, row):
    """Into a row of the run. False if float32 cannot square it."""
    centred, zero = run.centred, as_vector(0, np.float32)
    peak, longest, whole = zero, np.float32(0), np.float32(0)
    for start in range(0, len(centred), STRETCH):
        squares = zero
        for at in range(start, min(start + STRETCH, len(centred)), WIDTH):
            values = as_vector(load_padded(point, at) - load(run.sample, at), np.float32)
            store(centred, at, values)
            squares, peak = fma(values, values, squares), max(peak, max(values, zero - values))
        both, low = total(squares), total(squares * load(LOW_HALVES, 0))
        longest, whole = max(longest, low, both - low), whole + both
    if not whole < 1e32:
        return False

    step = np.float32(max(largest(peak) * (1 / LEVELS), np.sqrt(longest) * (1 / LENGTH), 1e-14))
    squares = errors = zero
    for at in range(0, len(centred), WIDTH):
        levels = rint(load(centred, at) * (1 / step))
        store(run.levels[row], at, levels + LEVELS)
        moved = fma(levels, -step, load(centred, at))
        squares, errors = fma(levels, levels, squares), fma(moved, moved, errors)
    noise, terms = (len(point) + 32) * EPSILON, run.terms[row]
    terms[STEP], terms[SQUARE] = step, (1 - 2 * noise) * total(squares) * step * step
    terms[MARGIN] = (1 + noise) * np.sqrt(total(errors)) + 4 * EPSILON * np.sqrt(whole) + 1e-16  # centring; underflow
    return True


@helper
def pack_query(run, panels, query):
    """Move the run's first point to this query's lane."""
    panel, lane = query // COLUMNS, query % COLUMNS
    levels = run.levels[0]
    for stretch in range(panels.offsets.shape[1]):
        both = low = 0
        for at in range(stretch * STRETCH, min(stretch * STRETCH + STRETCH, len(levels)), WIDTH):
            signed = as_vector(load(levels, at), np.float32) - LEVELS
            store(levels, at, signed)
            both, low = both + int(total(signed)), low + int(total(signed * load(LOW_HALVES, 0)))
        halves = -LEVELS * low & 0xFFFF | -LEVELS * (both - low) << 16
        panels.offsets[panel, stretch, lane] = -LEVELS * both if HAS_VNNI else halves
    for word in range(run.words.shape[1]):
        panels.words[panel, word, lane] = run.words[0, word]
    panels.terms[panel, STEP, lane], panels.terms[panel, SQUARE, lane] = 2 * run.terms[0, STEP], -run.terms[0, SQUARE]
