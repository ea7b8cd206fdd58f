"""What a filter is given, and what it gives back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

FLOAT32_MAGNITUDE = 1e14  # larger values could overflow float32 scores
TOLERABLE_OFFSET = 6000  # of (d + 32) ‖x‖² / ‖x − centre‖², to which a float32 score's relative error is proportional
CENTRE_SAMPLE = 17  # rows


class Shard(NamedTuple):
    """Consecutive rows of the database, on the device that searches them."""

    rows: Tensor  # (n, d)
    norms: Tensor  # (n,)
    centre: Tensor  # (d,)
    needs_centring: bool  # the rows lie so far from the origin that float32 products would lose their differences
    suits_float32: bool

    @classmethod
    def of(cls, rows: Tensor) -> "Shard":
        count, dimensions = rows.shape
        norms = vector_norm(rows, dim=1)
        sample = rows[:: math.ceil(count / CENTRE_SAMPLE)]
        centre = sample.sort(0).values[len(sample) // 2]  # a median, which outliers do not drag away from the bulk

        # With ‖x‖² ≈ ‖centre‖² + ‖x − centre‖², the tolerable offset limits ‖centre‖ / ‖x − centre‖.
        tolerable_ratio = math.sqrt(max(0, TOLERABLE_OFFSET / (dimensions + 32) - 1))
        is_too_far = vector_norm(centre) > tolerable_ratio * vector_norm(sample - centre, dim=1)
        needs_centring = bool(is_too_far.sum() > len(sample) // 2)
        return cls(rows, norms, centre, needs_centring, float(norms.amax()) <= FLOAT32_MAGNITUDE)

    def centred(self, points: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Subtracted in the wider of the two types, and only then rounded."""
        widened = points.to(torch.promote_types(points.dtype, dtype))
        return (widened - self.centre).to(dtype)


class Queries(NamedTuple):
    """Asks for each point's k nearest rows within its radius or, if k is 0, for all the rows in that ball."""

    points: Tensor  # (m, d), on any device
    radii: Tensor  # float64 (m,), on the device that searches
    k: int

    def select(self, positions: Tensor) -> "Queries":
        """These queries alone, with their points moved to the device that searches."""
        points = self.points.index_select(0, positions.to(self.points.device))
        return Queries(points.to(self.radii.device), self.radii[positions], self.k)


class Ranking(NamedTuple):
    """Measured rows for some of the queries. Of two equally near rows, the lower comes first."""

    queries: Tensor  # (found,): their positions
    distances: Tensor  # float64 (found, any); unused places hold the query's radius or more
    rows: Tensor  # (found, any)
    overflowed: Tensor  # bool (m,): these queries had too many candidates, and need a more precise filter


class Members(NamedTuple):
    """Every pair of a ball and a row inside it, except for the balls that overflowed."""

    balls: Tensor  # (pairs,)
    rows: Tensor  # (pairs,)
    overflowed: Tensor  # bool (m,)
