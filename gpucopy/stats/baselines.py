"""The published tests that benchmarks set beside C_T and the copy rate. All take checked features on one device."""

import math

import torch
from torch import Tensor

from gpucopy.hardware import exact_math
from gpucopy.randomness import seeded_sample
from gpucopy.search import Index
from gpucopy.stats.ct import proportion_z
from gpucopy.stats.kmeans import assign, fit_centres

MMD_POINTS = 2000  # of each set: the test costs their square


def _sample(points: Tensor, size: int, seed: int) -> Tensor:
    return points[seeded_sample(len(points), size, seed).to(points.device)]


def two_sample_accuracy(generated: Tensor, train: Tensor, seed: int) -> tuple[float, float]:
    """Leave-one-out 1-NN accuracy on the generated and the training side, at equal sizes. Ideal 0.5; copies give 0."""
    size = min(len(generated), len(train))
    # Shuffled, or ties would go to one side.
    order = torch.randperm(2 * size, generator=torch.Generator().manual_seed(seed)).to(train.device)
    points, is_real = torch.cat([_sample(generated, size, seed), _sample(train, size, seed)])[order], order >= size
    right = is_real[Index(points).search_others(None, 1).indices[:, 0]] == is_real
    return int(right[~is_real].sum()) / size, int(right[is_real].sum()) / size


@exact_math()
def binning(generated: Tensor, train: Tensor, bins: int, seed: int) -> float:
    """Richardson and Weiss's NDB: the share of k-means bins in which the two sets' shares differ at the 5% level."""
    centres = fit_centres(train, bins, seed)
    ours, theirs = (assign(points, centres).bincount(minlength=bins).tolist() for points in (generated, train))
    return (
        sum(abs(proportion_z(a, len(generated), b, len(train))) > 1.96 for a, b in zip(ours, theirs, strict=True))
        / bins
    )


@exact_math()
def precision_recall_curve(generated: Tensor, real: Tensor, clusters: int, seed: int) -> tuple[Tensor, Tensor]:
    """Sajjadi et al.'s curve, from the two sets' histograms over k-means clusters of their union."""
    centres = fit_centres(torch.cat([generated, real]), clusters, seed)
    q, p = (assign(points, centres).bincount(minlength=clusters).double() / len(points) for points in (generated, real))
    slopes = torch.linspace(1e-6, math.pi / 2 - 1e-6, 1001, dtype=torch.float64, device=real.device).tan()
    precision = torch.minimum(slopes[:, None] * p, q).sum(1)
    return precision, precision / slopes


def best_f_score(precision: Tensor, recall: Tensor, beta: float) -> float:
    return float(((1 + beta**2) * precision * recall / (beta**2 * precision + recall).clamp(min=1e-12)).max())


@exact_math()
def relative_mmd_z(generated: Tensor, train: Tensor, heldout: Tensor, seed: int) -> float:
    """Bounliphone et al.'s three-sample test: MMD²(T, Q) − MMD²(T, P) in standard errors; negative suggests copying.

    The Gaussian kernel's width is the median distance, and the variance is the U-statistic's leading term.
    """
    q, t, p = (_sample(points, MMD_POINTS, seed).double() for points in (generated, train, heldout))
    width = torch.cdist(_sample(t, 300, seed), _sample(p, 300, seed)).quantile(0.5).clamp(min=1e-150)

    def mean_kernel(x: Tensor, y: Tensor) -> Tensor:
        sums = torch.exp(-(torch.cdist(x, y) / width).square() / 2).sum(1)
        return (sums - 1) / (len(y) - 1) if x is y else sums / len(y)

    qq, qt, pp, pt = mean_kernel(q, q), mean_kernel(q, t), mean_kernel(p, p), mean_kernel(p, t)
    influences = qq - qt, pp - pt, mean_kernel(t, q) - mean_kernel(t, p)
    variance = sum(4 * float(each.var()) / len(each) for each in influences)
    return float((qq - 2 * qt).mean() - (pp - 2 * pt).mean()) / math.sqrt(variance)


def nearest_ratio_share(generated: Tensor, train: Index) -> float:
    """The share of samples whose nearest training point is under a third as far as the second (Yoon et al.)."""
    distances = train.search(generated, 2).distances
    return float((3 * distances[:, 0] < distances[:, 1]).double().mean())


def authentic_percent(generated: Tensor, train: Index, spacing: Tensor) -> float:
    """AuthPct (Alaa et al.): samples farther from their nearest training point than its `spacing` to its own."""
    distances, nearest = train.search(generated, 1)
    return 100 * float((distances[:, 0] > spacing[nearest[:, 0]]).double().mean())
