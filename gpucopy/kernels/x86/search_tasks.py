"""Cuts a search into calls of the kernel for several threads, and joins their answers."""

import math

import numpy as np
import torch

from gpucopy.features import split_evenly
from gpucopy.kernels.x86 import search, threads
from gpucopy.kernels.x86.int8 import QueryPanels, RowBlock
from gpucopy.kernels.x86.product import COLUMNS, ROWS
from gpucopy.kernels.x86.search import NeighbourLists

FEW_QUERIES = 6  # for this many, a row is measured as fast as it is quantised
QUERY_BYTES = 2**19  # of the quantised queries in one task, which stay in the L2 cache
SETUP_COST = 2**23  # multiplications in the time that a task holds the GIL, so that n threads need n² times as many


def nearest(queries: np.ndarray, rows: np.ndarray, k: int, radii: np.ndarray | float) -> NeighbourLists:
    """`queries` (m, d) and `rows` (n, d) must be contiguous. A task that meets NaN or a huge value overflows."""
    thread_count, query_parts, row_parts = _plan(len(queries), len(rows), rows.shape[1], k)
    answers = [_empty_lists(len(queries), k, radii) for _ in row_parts]

    def work(task: tuple[slice, slice, NeighbourLists]) -> None:
        query_part, row_part, answer = task
        lists = NeighbourLists(*[field[query_part] for field in answer])
        fill = search.measure_all if len(queries) <= FEW_QUERIES else _scan
        finished = fill(queries[query_part], rows[row_part], row_part.start, lists)
        if not finished:
            lists.overflowed[:] = True

    tasks = [
        (query_part, row_part, answer)
        for query_part in query_parts
        for row_part, answer in zip(row_parts, answers, strict=True)
    ]
    threads.run(work, tasks, thread_count)
    for others in answers[1:]:
        search.merge(answers[0], others)
    return answers[0]


def _scan(queries: np.ndarray, rows: np.ndarray, first_row: int, lists: NeighbourLists) -> bool:
    """The kernel allocates nothing, so it is given its scratch space."""
    count, dimensions = queries.shape
    block = RowBlock.empty(dimensions, rows.dtype)
    panels = QueryPanels.empty(count, dimensions)
    products = np.empty((ROWS, COLUMNS), np.int32)
    measured = np.zeros(count, np.int64)
    return search.scan(queries, rows, first_row, lists, block, panels, products, measured)


def _empty_lists(count: int, k: int, radii: np.ndarray | float) -> NeighbourLists:
    distances = np.empty((count, k))
    distances.T[:] = radii
    return NeighbourLists(distances, np.full((count, k), -1, np.int64), np.zeros(count, bool))


def _plan(query_count: int, row_count: int, dimensions: int, k: int) -> tuple[int, list[slice], list[slice]]:
    """The number of threads, and how to split the queries and the rows. The constants are measured overheads."""
    cost = (query_count + 64) * (row_count + 256) * (dimensions + 64)
    thread_count = max(1, min(torch.get_num_threads(), math.isqrt(cost // SETUP_COST)))
    query_parts = math.ceil(query_count * (dimensions + 64) / QUERY_BYTES)

    # Every part of the queries quantises the rows anew. Every part of the rows measures about 6 k pairs for each
    # query while the radius shrinks. The threads split whichever side repeats less work.
    if 6 * k * query_count < row_count:
        row_parts = thread_count
    else:
        row_parts = 1
        query_parts = math.ceil(query_parts / thread_count) * thread_count
    return (
        thread_count,
        split_evenly(query_count, math.ceil(query_count / query_parts)),
        split_evenly(row_count, math.ceil(row_count / row_parts)),
    )
