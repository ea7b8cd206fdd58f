"""Finds out whether a large search is cheaper on a few leading axes. The choice affects only its speed."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from gpucopy.hardware import has_vnni
from gpucopy.randomness import seeded_sample
from gpucopy.search.job import Job, Shard

WIDTHS = (64, 96, 128, 192, 256, 384)
SAMPLE, PILOTS = 2048, 48  # rows that the axes are fitted to, and queries that try them


def float32_cost() -> int:
    """Of a multiplication, in int8 ones."""
    return 8 if has_vnni() else 3


def worth_a_trial(count: int, width: int, dimensions: int) -> bool:
    """It then costs a quarter of the search at most."""
    is_large = min(count, width) >= SAMPLE // 2 and count * width >= 2**25 * float32_cost()
    return 3 * WIDTHS[0] <= 2 * dimensions and is_large


def cheapest_axes(shard: Shard, job: Job) -> Tensor | None:
    """A (d, h) matrix that lengthens no vector, or None if screening in all d dimensions is as cheap."""
    (width, dimensions), count = shard.rows.shape, len(job.queries)
    widths = [each for each in WIDTHS if each <= 2 * dimensions // 3]
    fitted, probes = (shard.centred(shard.rows[seeded_sample(width, SAMPLE, seed)]) for seed in (0, 1))
    axes = _leading_axes(normalize(fitted), widths[-1])  # normalised, so that outliers do not claim them

    pilots = job.part(seeded_sample(count, PILOTS, 0))
    radii, shares = _stages(shard.rows, pilots)
    queries, probes = shard.centred(pilots.queries) @ axes, probes @ axes

    def cost(kept: int) -> float:
        """Of a pair, in int8 multiplications: the product, projecting, and measuring the pairs that pass."""
        passes = torch.cdist(queries[:, :kept], probes[:, :kept]) <= 1.03 * radii[:, :, None]
        passing = np.dot(passes.float().mean((1, 2)).tolist(), shares)
        return kept + float32_cost() * kept * dimensions * (1 / count + 1 / width) + passing * (4000 + 30 * dimensions)

    least, best = min((cost(kept), kept) for kept in widths)
    return _spread(axes[:, :best]) if least < 0.85 * dimensions else None


def _stages(rows: Tensor, job: Job) -> tuple[Tensor, np.ndarray]:
    """The queries' radii as a search goes on, and the share of the rows that meet each line of them."""
    if not job.k:
        return job.radii[None], np.ones(1)
    seen = rows[: max(min(len(rows) // 4, 2**16), SAMPLE, job.k)]
    distances = torch.cdist(job.queries.to(seen.dtype), seen)
    counts = np.maximum(job.k, len(seen) // np.array([64, 16, 4, 1]))
    radii = torch.stack([distances[:, :count].topk(job.k, largest=False).values[:, -1] for count in counts])
    return radii.minimum(job.radii), np.diff([0, *np.minimum(2 * counts[:-1] / len(rows), 1), 1])


def _random(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _leading_axes(points: Tensor, count: int) -> Tensor:
    """Roughly the principal axes, strongest first."""
    basis = _random(points.shape[1], count)
    for _ in range(2):
        basis = torch.linalg.qr(points.T @ (points @ basis)).Q
    return basis


def _spread(axes: Tensor) -> Tensor:
    """The same subspace, turned at random so that no coordinate dwarfs the others when they are rounded."""
    turn = torch.linalg.qr(_random(axes.shape[1], axes.shape[1]).double()).Q
    # Orthonormal in float64, then shrunk by more than float32 can stretch it.
    return (torch.linalg.qr(axes.double()).Q @ turn * (1 - 2.0**-16)).float()
