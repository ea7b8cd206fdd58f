"""Seeded k-means++ and Lloyd's iterations, with all starts run as one batch."""

import math

import torch
from torch import Tensor

from gpucopy.features import map_rows
from gpucopy.hardware import tiling
from gpucopy.randomness import seeded_sample

STARTS = 10
MAX_ITERATIONS = 100
TOLERANCE = 1e-4  # of the mean variance per dimension


def fit_centres(points: Tensor, cells: int, seed: int) -> Tensor:
    """The starts compete on a sample of the points; the best is then refined on all of them."""
    origin = points.mean(0)
    spread = float(
        torch.linalg.vector_norm(points[:: -(-len(points) // 4096)] - origin, dtype=torch.float64, dim=1).mean()
    )
    scaled = (points - origin).div_(spread or 1).float()
    sample = scaled[seeded_sample(len(points), max(4096, 200 * cells), seed).to(points.device)]
    centres, costs = _lloyd(sample, _plus_plus(sample, cells, seed))
    best, _ = _lloyd(scaled, centres[costs.argmin()][None])
    return best[0].to(points.dtype) * spread + origin


def assign(points: Tensor, centres: Tensor) -> Tensor:
    """Each point's nearest centre."""
    origin = centres.double().mean(0)
    step = max(1, tiling(points.device).values // max(points.shape[1], len(centres)))
    return map_rows(lambda part: _scores(part - origin, (centres - origin)[None])[0].min(0).indices, points, step)


def _scores(points: Tensor, centres: Tensor) -> Tensor:
    """Squared distances, less the points' own squares: (starts, cells, points)."""
    flat = centres.flatten(0, 1)
    return torch.addmm(flat.square().sum(1, keepdim=True), flat, points.T, alpha=-2).unflatten(0, centres.shape[:2])


def _plus_plus(points: Tensor, cells: int, seed: int) -> Tensor:
    # Drawn on the host, so that a seed means the same on every device.
    draws = torch.rand(cells, STARTS, 1, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    squares = points.square().sum(1)
    gaps, nearest, centres = points.new_ones((STARTS, len(points))), points.new_full((), math.inf), []
    for draw in draws.to(points.device):
        # Whole numbers: CUDA has no deterministic running sum of floats.
        totals = (gaps / gaps.amax(1, keepdim=True).clamp(min=1e-30) * 2**24).long().cumsum(1)
        chosen = torch.searchsorted(totals, (draw.double() * totals[:, -1:]).long(), right=True)
        centres.append(points[chosen.clamp(max=len(points) - 1)])
        gaps = nearest = torch.minimum(nearest, (_scores(points, centres[-1])[:, 0] + squares).clamp(min=0))
    return torch.cat(centres, 1)


def _lloyd(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    starts, cells, dimensions = centres.shape
    parts = points.split(max(1, 4 * tiling(points.device).values // max(starts * cells, dimensions)))
    for _ in range(MAX_ITERATIONS):
        sums, counts, costs = (
            torch.zeros_like(centres),
            centres.new_zeros((starts, cells, 1)),
            centres.new_zeros(starts),
        )
        for part in parts:
            scores = _scores(part, centres)
            least = scores.amin(1, keepdim=True)
            members = scores.eq_(least)  # a product with these is deterministic, where index_add is not
            sums += members @ part
            counts += members.sum(2, keepdim=True)
            costs += least.sum((1, 2))
        previous, centres = centres, torch.where(counts > 0, sums / counts, centres)
        if (centres - previous).square().sum((1, 2)).amax() <= TOLERANCE / dimensions:
            break
    return centres, costs
