"""What a screen is given, and what it gives back."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

FLOAT32_MAGNITUDE = 1e14  # larger values could overflow float32 scores
TOLERABLE_OFFSET = 6000  # d × ‖x‖² / ‖x − centre‖², above which rows are centred for float32


class Shard(NamedTuple):
    """Rows that are screened together."""

    rows: Tensor
    norms: Tensor
    centre: Tensor
    is_offset: bool  # so far from the origin that floating-point products must be centred too
    suits_float32: bool

    @classmethod
    def of(cls, rows: Tensor) -> "Shard":
        # A median, so that outliers do not drag the centre away from the bulk.
        sample, norms = rows[:: -(-len(rows) // 17)], vector_norm(rows, dim=1)
        centre = sample.sort(0).values[len(sample) // 2]
        # A float32 score errs in proportion to d and to the points' squared norms.
        spreads = vector_norm(sample - centre, dim=1) * max(0, TOLERABLE_OFFSET / (len(centre) + 32) - 1) ** 0.5
        is_offset = bool((spreads < vector_norm(centre)).sum() > len(sample) // 2)
        return cls(rows, norms, centre, is_offset, float(norms.amax()) <= FLOAT32_MAGNITUDE)

    def centred(self, points: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return (points.to(torch.promote_types(points.dtype, dtype)) - self.centre).to(dtype)


class Job(NamedTuple):
    """Find each query's k nearest rows within its radius or, if k is 0, all of them."""

    queries: Tensor
    radii: Tensor
    k: int

    def part(self, positions: Tensor) -> "Job":
        queries = self.queries.index_select(0, positions.to(self.queries.device))
        return Job(queries.to(positions.device), self.radii[positions], self.k)


class Ranking(NamedTuple):
    """A line of measured rows for each of `queries`. Equally near rows stand in rising order."""

    queries: Tensor  # their positions, or a mask
    distances: Tensor  # spare places hold the radius or more
    rows: Tensor
    crowded: Tensor  # per query of the job: it has too many candidates, and needs a finer screen


class Members(NamedTuple):
    """Every pair of a ball and a row inside it, but for the crowded balls."""

    balls: Tensor
    rows: Tensor
    crowded: Tensor
