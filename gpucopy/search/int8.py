"""The tuned screen on x86, around the fused kernel in `x86`."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from gpucopy.features import map_rows
from gpucopy.hardware import inner_products
from gpucopy.search.job import Job, Members, Ranking, Shard
from gpucopy.search.screens import Screen
from gpucopy.search.subspace import cheapest_axes

if TYPE_CHECKING:
    from gpucopy.search.x86.kernels import Lists
    from gpucopy.search.x86.tasks import Projected

MAX_DIMENSIONS = 2**16  # or a product could overflow int32
BALL_PLACES = 96  # a ball with more rows is left to float32, which need not measure them


def pays(width: int, dimensions: int, k: int) -> bool:
    """Whether the product saves more over float32's than it costs to keep each query's k rows in order."""
    return dimensions <= MAX_DIMENSIONS and k**2 <= 128**2 + width * (dimensions + 80) // 128


def nearest(
    queries: Tensor, rows: Tensor, k: int, radii: np.ndarray | float = np.inf, projected: "Projected | None" = None
) -> "Lists":
    from gpucopy.search.x86 import tasks

    return tasks.nearest(queries.contiguous().numpy(), rows.contiguous().numpy(), k, radii, projected)


class Int8Screen(Screen):
    block = 2**16

    def _lists(self, queries: Tensor, k: int, radii: np.ndarray) -> "Lists":
        return nearest(queries, self.shard.rows, k, radii)

    def nearest(self, job: Job) -> Ranking:
        distances, rows, crowded = map(torch.from_numpy, self._lists(job.queries, job.k, job.radii.numpy()))
        return Ranking(~crowded, distances[~crowded], rows[~crowded], crowded)

    def members(self, job: Job) -> Members:
        _, rows, crowded = self._lists(job.queries, BALL_PLACES, np.nextafter(job.radii.numpy(), np.inf))
        crowded |= rows[:, -1] >= 0
        balls, places = ((rows >= 0) & ~crowded[:, None]).nonzero()
        return Members(*map(torch.from_numpy, (balls, rows[balls, places], crowded)))


class ProjectedScreen(Int8Screen):
    """Screens on a few leading `axes`, where that pays. A projection can only shorten a distance."""

    def __init__(self, shard: Shard, job: Job) -> None:
        super().__init__(shard, job)
        self._fit(job)

    def _fit(self, job: Job) -> None:
        self.axes, self._k = cheapest_axes(self.shard, job), job.k
        self.copies_rows = self.axes is not None
        self._rows = np.empty(0) if self.axes is None else self._project(self.shard.rows, self.axes)

    def _project(self, points: Tensor, axes: Tensor) -> np.ndarray:
        return map_rows(lambda part: inner_products(self.shard.centred(part), axes.T), points, 2048).numpy()

    def nearest(self, job: Job) -> Ranking:
        if self.axes is not None and job.k > self._k:  # its radii are wider than those that the axes were tried on
            self._fit(job)
        return super().nearest(job)

    def _lists(self, queries: Tensor, k: int, radii: np.ndarray) -> "Lists":
        from gpucopy.search.x86.tasks import Projected

        if self.axes is None:
            return super()._lists(queries, k, radii)
        # How far float32 can move a projected point, over its distance from the centre. A row within r of a query is
        # at most r farther from there.
        noise = (4 + self.dimensions * self.axes.shape[1] ** 0.5) * torch.finfo(torch.float32).eps
        slack = 2 * noise * vector_norm(self.shard.centred(queries), dim=1).double()
        projected = Projected(self._project(queries, self.axes), self._rows, slack.numpy(), noise)
        lists = nearest(queries, self.shard.rows, k, radii, projected)
        if len(crowded := lists.crowded.nonzero()[0]):  # all the dimensions in int8 still cost far less than float32
            for whole, part in zip(lists, super()._lists(queries[crowded], k, radii[crowded]), strict=True):
                whole[crowded] = part
        return lists
