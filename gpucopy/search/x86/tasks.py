"""Cuts a search into calls of the kernel, and joins their answers."""

import math
from typing import NamedTuple

import numpy as np
import torch

from gpucopy.features import slabs
from gpucopy.search.x86 import kernels
from gpucopy.search.x86.kernels import Lists, Task
from gpucopy.search.x86.rounding import Panels, Run
from gpucopy.x86 import threads

FEW = 6  # queries, for which a row is compared as fast as it is rounded
BLOCK = 2**19  # rounded values of the queries in one task, which stay in the cache
SETUP = 2**23  # multiplications in the time that a task holds the GIL, so that n threads need n² times as many


class Projected(NamedTuple):
    """Stand-ins to screen. Two of them lie at most `slack + noise × distance` farther apart than the true points."""

    queries: np.ndarray
    rows: np.ndarray
    slack: np.ndarray  # per query
    noise: float


def nearest(
    queries: np.ndarray, rows: np.ndarray, k: int, radii: np.ndarray | float, projected: Projected | None = None
) -> Lists:
    """The arrays must be contiguous. If any value is too large for float32 to square, or NaN, its task is crowded."""
    screened = projected or Projected(queries, rows, np.zeros(len(queries)), 0.0)
    count, blocks, stretches = _divide(len(queries), len(rows), screened.rows.shape[1], k)
    answers = [_empty_lists(len(queries), k, radii) for _ in stretches]

    def work(job: tuple[slice, slice, Lists]) -> None:
        block, stretch, whole = job
        lists = Lists(*[each[block] for each in whole])
        if len(queries) <= FEW:
            finished = kernels.compare(queries[block], rows[stretch], lists, stretch.start)
        else:
            points = queries[block], rows[stretch], screened.queries[block], screened.rows[stretch]
            task, run = Task.of(stretch.start, screened.slack[block], screened.noise), Run.like(screened.rows)
            finished = kernels.scan(*points, lists, task, run, Panels.empty(len(lists.rows), run))
        if not finished:
            lists.crowded[:] = True

    threads.run(work, [(block, *each) for block in blocks for each in zip(stretches, answers, strict=True)], count)
    for others in answers[1:]:
        kernels.merge(answers[0], others)
    return answers[0]


def _empty_lists(count: int, k: int, radii: np.ndarray | float) -> Lists:
    lists = Lists(np.empty((count, k)), np.empty((count, k), np.int64), np.zeros(count, bool))
    lists.distances.T[:], lists.rows[:] = radii, -1
    return lists


def _divide(queries: int, width: int, dimensions: int, k: int) -> tuple[int, list[slice], list[slice]]:
    """Threads, blocks of queries and stretches of rows."""
    work = (queries + 64) * (width + 256) * (dimensions + 64)
    count = max(1, min(torch.get_num_threads(), math.isqrt(work // SETUP)))
    blocks = -(-queries * (dimensions + 64) // BLOCK)
    # Every block rounds the rows anew, and every stretch measures about 6 k rows a query while its radius shrinks.
    if 6 * k * queries < width:
        return count, slabs(queries, -(-queries // blocks)), slabs(width, -(-width // count))
    return count, slabs(queries, -(-queries // (-(-blocks // count) * count))), [slice(0, width)]
