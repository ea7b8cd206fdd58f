"""Seeded k-means: k-means++ starts (Arthur and Vassilvitskii 2007), then Lloyd's iterations.

All starts run as one batch, so centres have the shape (starts, cells, d). The points may lie on the host, and are
never copied whole: an iteration needs only `cell_sums`, which is a sum over chunks of rows and over ranks.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gpucopy.distributed.sharded import Sharded, Table
from gpucopy.memory import retry_smaller
from gpucopy.randomness import seeded_sample
from gpucopy.stats.moments import chunk_rows, chunks, column_means, product_rows

STARTS = 10
MAX_ITERATIONS = 100
TOLERANCE = 1e-4  # of the mean variance per dimension, as in scikit-learn
MIN_SAMPLE, SAMPLE_PER_CELL = 4096, 200  # the size of the sample on which the starts compete


class CellSums(NamedTuple):
    """What one of Lloyd's iterations needs. Those of several parts of a set add up to those of the whole."""

    sums: Tensor  # (starts, cells, d): of each cell's points
    counts: Tensor  # (starts, cells, 1)
    costs: Tensor  # (starts,): the squared distances to the nearest centres, less a term that all starts share


def fit_centres(points: Table, cells: int, seed: int, device: torch.device | None = None) -> Tensor:
    """Centres (cells, d) on the device. The starts compete on a sample, and the best is refined on all points."""
    table = Sharded.of(points)
    own, ranks = table.own, table.ranks
    device, dimensions = device or own.device, own.shape[1]
    sample = table.take(seeded_sample(len(table), max(MIN_SAMPLE, SAMPLE_PER_CELL * cells), seed)).to(device)

    # The work is done in float32, on points that are centred and scaled to a mean length of 1.
    origin = column_means(table, device).to(own.dtype)
    scale = float(torch.linalg.vector_norm(sample - origin, dim=1, dtype=torch.float64).mean()) or 1.0

    def normalised(rows: Tensor, starts: int) -> Iterator[Tensor]:
        for part in chunks(rows, device, product_rows(max(starts * cells, dimensions), device)):
            yield (part - origin).div_(scale).float()

    def best_start() -> Tensor:
        sample_parts = list(normalised(sample, STARTS))
        starts = _plus_plus(torch.cat(sample_parts), cells, seed)
        candidates, costs = lloyd(starts, lambda centres: cell_sums(sample_parts, centres))
        return candidates[costs.argmin()]

    def sums_over_all_points(centres: Tensor) -> CellSums:
        own_sums = retry_smaller(lambda: cell_sums(normalised(own, 1), centres))
        return CellSums(*map(ranks.sum, own_sums))

    best = ranks.first(retry_smaller(best_start))  # so that all ranks take the same steps
    refined, _ = lloyd(best[None], sums_over_all_points)
    return refined[0].to(own.dtype) * scale + origin


def assign(points: Tensor, centres: Tensor) -> Tensor:
    """The number of each point's nearest centre (n,), found in float64 on the centres' device."""
    origin = centres.double().mean(0)
    shifted = (centres - origin)[None]
    nearest = torch.empty(len(points), dtype=torch.int64, device=centres.device)
    rows = chunk_rows(max(centres.shape), centres.device)
    for part, out in zip(chunks(points, centres.device, rows), nearest.split(rows), strict=True):
        out.copy_(_scores(part - origin, shifted)[0].min(0).indices)
    return nearest


def cell_sums(parts: Iterable[Tensor], centres: Tensor) -> CellSums:
    """Give each point of each part (rows, d) to its nearest centre, and add up the cells in float64."""
    starts, cells, _ = centres.shape
    sums = torch.zeros_like(centres, dtype=torch.float64)
    counts, costs = sums.new_zeros((starts, cells, 1)), sums.new_zeros(starts)
    for part in parts:
        scores = _scores(part, centres)
        least = scores.amin(1, keepdim=True)
        # A product with these zeros and ones is deterministic on CUDA, which index_add is not.
        members = scores.eq_(least)  # (starts, cells, rows)
        sums += members @ part
        counts += members.sum(2, keepdim=True)
        costs += least.sum((1, 2))
    return CellSums(sums, counts, costs)


def lloyd(centres: Tensor, sums_for: Callable[[Tensor], CellSums]) -> tuple[Tensor, Tensor]:
    """Move each centre to the mean of its cell until none moves. Returns the centres and each start's cost."""
    variance_per_dimension = 1 / centres.shape[2]  # since the points have a length of about 1
    for _ in range(MAX_ITERATIONS):
        sums, counts, costs = sums_for(centres)
        moved = torch.where(counts > 0, sums / counts, centres).float()
        largest_shift = (moved - centres).square().sum((1, 2)).amax()
        centres = moved
        if largest_shift <= TOLERANCE * variance_per_dimension:
            break
    return centres, costs


def _scores(points: Tensor, centres: Tensor) -> Tensor:
    """‖c‖² − 2 c·x, which orders the centres as ‖x − c‖² does: (starts, cells, points)."""
    flat = centres.flatten(0, 1)
    squares = flat.square().sum(1, keepdim=True)
    return torch.addmm(squares, flat, points.T, alpha=-2).unflatten(0, centres.shape[:2])


def _plus_plus(points: Tensor, cells: int, seed: int) -> Tensor:
    """Draw each centre from the points, with odds in proportion to the squared distance to the centres so far."""
    # Drawn on the host, so that a seed means the same on every device.
    uniforms = torch.rand(cells, STARTS, 1, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    squares = points.square().sum(1)
    odds = points.new_ones((STARTS, len(points)))
    nearest = torch.full_like(odds, math.inf)
    centres = []
    for uniform in uniforms.to(points.device):
        # The odds become whole numbers, because CUDA has no deterministic running sum of floats.
        relative_odds = odds / odds.amax(1, keepdim=True).clamp(min=1e-30)
        running = (relative_odds * 2**24).long().cumsum(1)
        target = (uniform.double() * running[:, -1:]).long()
        chosen = torch.searchsorted(running, target, right=True).clamp(max=len(points) - 1)
        centre = points[chosen]  # (STARTS, 1, d)
        centres.append(centre)
        distances = (_scores(points, centre)[:, 0] + squares).clamp(min=0)
        odds = nearest = torch.minimum(nearest, distances)
    return torch.cat(centres, 1)
