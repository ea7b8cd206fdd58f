"""Exact nearest neighbours in one kernel: quantise, multiply in int8, and measure the pairs that pass in float64.

Let R be the distance of query q's k-th nearest row so far. By the triangle inequality, a row x can be nearer only if

    ‖q̂ − x̂‖ ≤ R + ‖q − q̂‖ + ‖x − x̂‖

where q̂ and x̂ are the quantised points. This is filter-and-refine search, with the proof in docs/search.md. Neither
the quantised rows nor their products leave the cache.
Reference implementation: `search.filters.Float32Filter`.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from gpucopy.kernels.x86.compiling import inlined, kernel
from gpucopy.kernels.x86.int8 import EPSILON, RADIUS, SCALE, SQUARE, find_centre, pack_query, quantise_point
from gpucopy.kernels.x86.product import BLOCK_ROWS, COLUMNS, ROWS, multiply_int8
from gpucopy.kernels.x86.vectors import WIDTH, as_vector, fma, load, load_padded, total, widen

SHUFFLING_PRIME = 2654435761  # above any count of blocks, so that its multiples visit each block once
UNDERFLOW_SQUARES = 1e-32  # more than underflow can add to a float32 sum of squares


class NeighbourLists(NamedTuple):
    """Each query's nearest rows, in order."""

    distances: np.ndarray  # float64 (m, k); where fewer than k were found, the rest hold the query's radius
    rows: np.ndarray  # int64 (m, k); the rest hold −1
    overflowed: np.ndarray  # bool (m,): these queries had too many candidates for int8, and their lists are void


@kernel
def scan(queries, rows, first_row, lists, block, panels, products, measured):
    """Fill `lists` for `queries` (m, d) from `rows` (n, d), which are numbered from `first_row`.

    `block`, `panels` and `products` are scratch space, and `measured` (m,) counts each query's measured pairs from 0.
    It gives up and returns False on values that float32 cannot square, or once every query has overflowed.
    """
    find_centre(rows, block)
    for query in range(len(queries)):
        if not quantise_point(queries[query], block, 0):
            return False
        pack_query(block, panels, query)
        panels.terms[query // COLUMNS, RADIUS, query % COLUMNS] = _widened_radius(lists, panels, query)

    block_count = (len(rows) + BLOCK_ROWS - 1) // BLOCK_ROWS
    active_queries = len(queries)
    for number in range(block_count):
        # In a shuffled order, or radii would stay wide for long on a database that is sorted by class.
        start = number * SHUFFLING_PRIME % block_count * BLOCK_ROWS
        count = min(BLOCK_ROWS, len(rows) - start)
        for row in range(count):
            if not quantise_point(rows[start + row], block, row):
                return False
        budget = _budget(lists.rows.shape[1], number * BLOCK_ROWS, len(rows))
        for panel in range(len(panels.terms)):
            words, offsets, terms = panels.words[panel], panels.offsets[panel], panels.terms[panel]
            for first in range(0, count, ROWS):
                multiply_int8(words, block.words[first], products, offsets)
                if not _any_passes(products, terms, block.terms, first):
                    continue
                for member in range(min(ROWS, count - first)):
                    row = start + first + member
                    lanes = _passing_lanes(products, terms, block.terms, first, member)
                    while lanes:
                        lane = trailing_zeros(lanes)
                        lanes &= lanes - 1  # clears that bit
                        query = panel * COLUMNS + lane
                        _measure(lists, query, queries[query], rows[row], first_row + row)
                        terms[RADIUS, lane] = _widened_radius(lists, panels, query)
                        measured[query] += 1
                        if measured[query] > budget:
                            lists.overflowed[query] = True
                            terms[RADIUS, lane] = np.nan  # which no row passes
                            active_queries -= 1
        if not active_queries:
            return False
    return True


@kernel
def measure_all(queries, rows, first_row, lists):
    """`scan` for so few queries that quantising the rows would cost more than it saves."""
    for row in range(len(rows)):
        for query in range(len(queries)):
            if not _measure(lists, query, queries[query], rows[row], first_row + row):
                return False
    return True


@kernel
def merge(lists, others):
    """Add `others`, which were found among other rows for the same queries."""
    for query in range(len(lists.rows)):
        lists.overflowed[query] |= others.overflowed[query]
        for rank in range(lists.rows.shape[1]):
            _insert(lists, query, others.distances[query, rank], others.rows[query, rank])


@kernel
def pair_distances(queries, database, rows, columns, distances):
    """distances[p] = ‖queries[rows[p]] − database[columns[p]]‖. False if a pair is out of bounds.

    It sums as `scan` does, so that equal rows tie exactly whichever filter found them.
    Reference implementation: `search.distances.plain_pair_distances`.
    """
    if queries.shape[1] != database.shape[1] or len(rows) != len(columns):
        return False
    for pair in range(len(rows)):
        if not (0 <= rows[pair] < len(queries) and 0 <= columns[pair] < len(database)):
            return False
        distances[pair] = np.sqrt(_squared_distance(queries[rows[pair]], database[columns[pair]], np.float64))
    return True


@inlined
def _budget(k, rows_seen, row_count):
    """How many pairs a query may measure before the float32 filter would be cheaper. It affects only speed."""
    to_fill_the_list = 8 * k + 64
    head_start = row_count // 4  # radii are widest at the beginning
    return to_fill_the_list + (rows_seen + head_start) // 12


@inlined
def _widened_radius(lists, panels, query):
    """R + ‖q − q̂‖, rounded up."""
    return (1 + 8 * EPSILON) * (lists.distances[query, -1] + panels.errors[query])


@inlined
def _passing_lanes(products, terms, row_terms, first, member):
    """One bit for each query of the panel, set if (R + ‖q − q̂‖ + ‖x − x̂‖)² − ‖q̂‖² + 2 q̂·x̂ ≥ ‖x̂‖²."""
    row = np.uint64(first + member)  # unsigned, as Numba tests a signed index for wrapping around
    lanes = 0
    for lane in range(0, COLUMNS, WIDTH):
        radii = load(terms, RADIUS * COLUMNS + lane) + row_terms[row, RADIUS]
        limits = fma(radii, radii, load(terms, SQUARE * COLUMNS + lane))
        doubled_products = load(products, member * COLUMNS + lane) * load(terms, SCALE * COLUMNS + lane)
        passes = fma(doubled_products, row_terms[row, SCALE], limits) >= row_terms[row, SQUARE]
        lanes |= passes << lane
    return lanes


@inlined
def _any_passes(products, terms, row_terms, first):
    lanes = 0
    for member in range(ROWS):
        lanes |= _passing_lanes(products, terms, row_terms, first, member)
    return lanes != 0


@inlined
def _measure(lists, query, query_point, row_point, row):
    """Offer a pair to the list in float64, unless float32 shows it too far apart. False if float32 is not finite."""
    rough = _squared_distance(query_point, row_point, np.float32)
    noise = (len(query_point) + 32) * EPSILON
    if rough * (1 - noise) - UNDERFLOW_SQUARES <= lists.distances[query, -1] ** 2:
        _insert(lists, query, np.sqrt(_squared_distance(query_point, row_point, np.float64)), row)
    return rough < np.inf


@inlined
def _insert(lists, query, distance, row):
    """One step of an insertion sort. Ties go to the lower row."""
    distances, rows = lists.distances[query], lists.rows[query]
    rank = len(rows) - 1
    if _precedes(distance, row, distances, rows, rank):
        while rank > 0 and _precedes(distance, row, distances, rows, rank - 1):
            distances[rank], rows[rank] = distances[rank - 1], rows[rank - 1]
            rank -= 1
        distances[rank], rows[rank] = distance, row


@inlined
def _precedes(distance, row, distances, rows, rank):
    return distance < distances[rank] or (distance == distances[rank] and row < rows[rank])


@inlined
def _squared_distance(left, right, dtype):
    squares = as_vector(0, dtype)
    whole_vectors = len(left) // WIDTH * WIDTH
    for offset in range(0, whole_vectors, WIDTH):
        differences = _subtract(load(left, offset), load(right, offset), dtype)
        squares = fma(differences, differences, squares)
    if whole_vectors < len(left):
        differences = _subtract(load_padded(left, whole_vectors), load_padded(right, whole_vectors), dtype)
        squares = fma(differences, differences, squares)
    return total(squares)


@inlined
def _subtract(left, right, dtype):
    """Rounded to `dtype` only after subtracting, so that a common offset costs no precision."""
    return as_vector(widen(left, dtype) - right, dtype)
