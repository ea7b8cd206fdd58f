"""The search as one kernel: round, multiply in int8, and measure the pairs that pass. docs/search.md has the proof.

Neither the rounded rows nor their scores leave the cache.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from gpucopy.search.x86.rounding import EPSILON, MARGIN, SQUARE, STEP, find_centre, pack_query, round_point
from gpucopy.x86.compiling import entry, helper
from gpucopy.x86.product import COLUMNS, ROWS, RUN, multiply_bytes
from gpucopy.x86.vectors import WIDTH, as_vector, fma, load, load_padded, total, widen

SCATTER = 2654435761  # a prime above any count of runs


class Lists(NamedTuple):
    """Each query's nearest rows in order. Spare places hold its radius, and row -1."""

    distances: np.ndarray
    rows: np.ndarray
    crowded: np.ndarray  # these queries need a finer screen, and their lists are void


class Task(NamedTuple):
    first_row: int
    noise: float
    errors: np.ndarray  # each query's slack, to which its rounding is added
    measured: np.ndarray
    products: np.ndarray

    @classmethod
    def of(cls, first_row: int, slack: np.ndarray, noise: float) -> "Task":
        return cls(first_row, noise, slack.copy(), np.zeros(len(slack), np.int64), np.empty((ROWS, COLUMNS), np.int32))


@entry
def scan(queries, rows, screened_queries, screened_rows, lists, task, run, panels):
    """Fill `lists`. False if it gave up: on values that float32 cannot square, or because every query was crowded."""
    find_centre(screened_rows, run)
    for query in range(len(queries)):
        if not round_point(screened_queries[query], run, 0):
            return False
        pack_query(run, panels, query)
        task.errors[query] += run.terms[0, MARGIN]
        panels.terms[query // COLUMNS, MARGIN, query % COLUMNS] = _reach(lists, task, query)

    runs, uncrowded = -(-len(rows) // RUN), len(queries)
    for number in range(runs):
        start = number * SCATTER % runs * RUN  # or radii would stay wide on a database that is sorted by class
        width = min(RUN, len(rows) - start)
        for row in range(width):
            if not round_point(screened_rows[start + row], run, row):
                return False
        # Beyond this many measured pairs, a query is cheaper to screen in float32.
        budget = 8 * lists.rows.shape[1] + 64 + (number * RUN + len(rows) // 4) // 12
        for panel in range(len(panels.terms)):
            words, offsets, terms = panels.words[panel], panels.offsets[panel], panels.terms[panel]
            for group in range(0, width, ROWS):
                multiply_bytes(words, run.words[group], task.products, offsets)
                if not _any_passes(task.products, terms, run.terms, group):
                    continue
                for member in range(min(ROWS, width - group)):
                    row, lanes = start + group + member, _passing(task.products, terms, run.terms, group, member)
                    while lanes:
                        lane, lanes = trailing_zeros(lanes), lanes & (lanes - 1)
                        query = panel * COLUMNS + lane
                        _consider(lists, query, queries[query], rows[row], task.first_row + row)
                        terms[MARGIN, lane] = _reach(lists, task, query)
                        task.measured[query] += 1
                        if task.measured[query] > budget:
                            lists.crowded[query], terms[MARGIN, lane], uncrowded = True, np.nan, uncrowded - 1
        if not uncrowded:
            return False
    return True


@entry
def compare(queries, rows, lists, first_row):
    """`scan` for so few queries that rounding the rows would cost more than it saves."""
    for row in range(len(rows)):
        for query in range(len(queries)):
            if not _consider(lists, query, queries[query], rows[row], first_row + row):
                return False
    return True


@helper
def _reach(lists, task, query):
    """How far from the rounded query a row within its radius can lie, before that is rounded too."""
    return (1 + task.noise + 8 * EPSILON) * (lists.distances[query, -1] + task.errors[query])


@helper
def _passing(products, terms, row_terms, group, member):
    """A bit for each query of the panel with (reach + ‖x − x̂‖)² − ‖q̂‖² + 2 q̂·x̂ ≥ ‖x̂‖²."""
    row, lanes = np.uint64(group + member), 0  # unsigned, as Numba tests other indices for wrapping around
    for at in range(0, COLUMNS, WIDTH):
        reach = load(terms, MARGIN * COLUMNS + at) + row_terms[row, MARGIN]
        room = fma(reach, reach, load(terms, SQUARE * COLUMNS + at))
        twice = load(products, member * COLUMNS + at) * load(terms, STEP * COLUMNS + at)
        lanes |= (fma(twice, row_terms[row, STEP], room) >= row_terms[row, SQUARE]) << at
    return lanes


@helper
def _any_passes(products, terms, row_terms, group):
    lanes = 0
    for member in range(ROWS):
        lanes |= _passing(products, terms, row_terms, group, member)
    return lanes != 0


@helper
def _consider(lists, query, point, other, row):
    """Measure a pair, unless float32 already shows it too far apart. False if that overflows, or is NaN."""
    rough = _sum_of_squares(point, other, np.float32)
    if rough * (1 - (len(point) + 32) * EPSILON) - 1e-32 <= lists.distances[query, -1] ** 2:
        _insert(lists, query, _distance(point, other), row)
    return rough < np.inf


@helper
def _insert(lists, query, distance, row):
    """Ties go to the lower row."""
    distances, rows, rank = lists.distances[query], lists.rows[query], lists.rows.shape[1] - 1
    if _precedes(distance, row, distances, rows, rank):
        while rank > 0 and _precedes(distance, row, distances, rows, rank - 1):
            distances[rank], rows[rank] = distances[rank - 1], rows[rank - 1]
            rank -= 1
        distances[rank], rows[rank] = distance, row


@helper
def _precedes(distance, row, distances, rows, rank):
    return distance < distances[rank] or (distance == distances[rank] and row < rows[rank])


@helper
def _distance(left, right):
    return np.sqrt(_sum_of_squares(left, right, np.float64))


@helper
def _sum_of_squares(left, right, dtype):
    squares, whole = as_vector(0, dtype), len(left) // WIDTH * WIDTH
    for at in range(0, whole, WIDTH):
        gaps = _gaps(load(left, at), load(right, at), dtype)
        squares = fma(gaps, gaps, squares)
    if whole < len(left):
        gaps = _gaps(load_padded(left, whole), load_padded(right, whole), dtype)
        squares = fma(gaps, gaps, squares)
    return total(squares)


@helper
def _gaps(left, right, dtype):
    """Rounded only once subtracted, so that a common offset costs no precision."""
    return as_vector(widen(left, dtype) - right, dtype)


@entry
def merge(lists, others):
    for query in range(len(lists.rows)):
        lists.crowded[query] |= others.crowded[query]
        for rank in range(lists.rows.shape[1]):
            _insert(lists, query, others.distances[query, rank], others.rows[query, rank])


@entry
def pair_distances(queries, database, rows, columns, distances):
    """With the sums of `scan`, so that equal rows tie exactly whichever screen found them. False if out of bounds."""
    if queries.shape[1] != database.shape[1] or len(rows) != len(columns):
        return False
    for pair in range(len(rows)):
        if not (0 <= rows[pair] < len(queries) and 0 <= columns[pair] < len(database)):
            return False
        distances[pair] = _distance(queries[rows[pair]], database[columns[pair]])
    return True
