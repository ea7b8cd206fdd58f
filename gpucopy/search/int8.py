"""The filter on x86: one kernel that multiplies in int8 and measures the pairs that pass."""

import torch

from gpucopy.kernels import x86
from gpucopy.search.filters import Filter
from gpucopy.search.records import Members, Queries, Ranking

BALL_CAPACITY = 96  # a ball with this many rows is left to float32, which need not measure them


class Int8Filter(Filter):
    queries_at_once = 2**16

    @staticmethod
    def suits(row_count: int, dimensions: int, k: int) -> bool:
        """Whether int8 saves more on the product than it costs to keep each query's k rows in order, as measured."""
        insertion_cost = k**2
        saving = 128**2 + row_count * (dimensions + 80) // 128
        return dimensions <= x86.MAX_DIMENSIONS and insertion_cost <= saving

    def nearest(self, queries: Queries) -> Ranking:
        distances, rows, overflowed = x86.nearest(queries.points, self.shard.rows, queries.k, queries.radii)
        answered = (~overflowed).nonzero()[:, 0]
        return Ranking(answered, distances[answered], rows[answered], overflowed)

    def members(self, queries: Queries) -> Members:
        open_radii = queries.radii.nextafter(torch.full_like(queries.radii, torch.inf))  # the kernel's balls are open
        _, rows, overflowed = x86.nearest(queries.points, self.shard.rows, BALL_CAPACITY, open_radii)
        is_listed = rows >= 0  # (m, BALL_CAPACITY)
        overflowed |= is_listed[:, -1]
        balls, places = (is_listed & ~overflowed[:, None]).nonzero(as_tuple=True)
        return Members(balls, rows[balls, places], overflowed)
