"""The published tests that benchmarks set beside C_T and the copy rate. All take checked features."""

import math

import torch
from torch import Tensor

from gpucopy.hardware import exact_math
from gpucopy.randomness import seeded_sample
from gpucopy.search import Index
from gpucopy.stats.ct import proportion_z
from gpucopy.stats.kmeans import assign, fit_centres

MMD_POINTS = 2000  # of each set: the test costs their square
WIDTH_POINTS = 300  # of each set, for the median distance that is the kernel's width
Z_TWO_SIDED = 1.96  # the 5% level
CURVE_POINTS = 1001  # as in Sajjadi et al.'s code


def _sample(points: Tensor, size: int, seed: int) -> Tensor:
    return points[seeded_sample(len(points), size, seed).to(points.device)]


def _histogram(points: Tensor, centres: Tensor) -> Tensor:
    return assign(points, centres).bincount(minlength=len(centres))


def two_sample_accuracy(generated: Tensor, train: Tensor, seed: int) -> tuple[float, float]:
    """The two-sample test of Lopez-Paz and Oquab (2017): is a point's nearest neighbour from its own set?

    Returns the accuracy on the samples and on as many training points. The ideal is 0.5, and copies give 0.
    """
    size, device = min(len(generated), len(train)), generated.device
    pooled = torch.cat([_sample(generated, size, seed), _sample(train, size, seed).to(device)])
    # Shuffled, or ties would all go to one side.
    order = torch.randperm(2 * size, generator=torch.Generator().manual_seed(seed)).to(device)
    is_real = order >= size
    nearest = Index(pooled[order]).search_others(None, 1).indices[:, 0]
    is_right = is_real[nearest] == is_real
    return int(is_right[~is_real].sum()) / size, int(is_right[is_real].sum()) / size


@exact_math()
def binning(generated: Tensor, train: Tensor, bins: int, seed: int) -> float:
    """NDB (Richardson and Weiss 2018): the share of k-means bins where the two sets' shares differ at the 5% level."""
    centres = fit_centres(train, bins, seed, generated.device)
    counts = zip(_histogram(generated, centres).tolist(), _histogram(train, centres).tolist(), strict=True)
    scores = [proportion_z(samples, len(generated), real, len(train)) for samples, real in counts]
    return sum(abs(z) > Z_TWO_SIDED for z in scores) / bins


@exact_math()
def precision_recall_curve(generated: Tensor, real: Tensor, clusters: int, seed: int) -> tuple[Tensor, Tensor]:
    """The curve of Sajjadi et al. (2018): for each slope λ, precision = Σ min(λp, q) and recall = precision / λ.

    p and q are the real and generated shares of k-means clusters of the two sets together.
    """
    device = generated.device
    centres = fit_centres(torch.cat([generated.to(real.device), real]), clusters, seed, device)
    generated_shares = _histogram(generated, centres).double() / len(generated)
    real_shares = _histogram(real, centres).double() / len(real)
    angles = torch.linspace(1e-6, math.pi / 2 - 1e-6, CURVE_POINTS, dtype=torch.float64, device=device)
    slopes = angles.tan()
    precision = torch.minimum(slopes[:, None] * real_shares, generated_shares).sum(1)
    return precision, precision / slopes


def best_f_score(precision: Tensor, recall: Tensor, beta: float) -> float:
    """The largest F_β = (1 + β²) P R / (β² P + R) along a curve."""
    denominator = (beta**2 * precision + recall).clamp(min=1e-12)
    return float(((1 + beta**2) * precision * recall / denominator).max())


@exact_math()
def relative_mmd_z(generated: Tensor, train: Tensor, heldout: Tensor, seed: int) -> float:
    """The three-sample test of Bounliphone et al. (2016): MMD²(T, Q) − MMD²(T, P) in standard errors.

    Q is generated, T training and P held-out data, so a negative value suggests copying. The kernel is Gaussian,
    with the median distance as its width. The variance is the leading term of the U-statistic's.
    """
    q, t, p = (
        _sample(points, MMD_POINTS, seed).to(generated.device, torch.float64) for points in (generated, train, heldout)
    )
    distances = torch.cdist(_sample(t, WIDTH_POINTS, seed), _sample(p, WIDTH_POINTS, seed))
    width = distances.quantile(0.5).clamp(min=1e-150)

    def mean_kernel(x: Tensor, y: Tensor) -> Tensor:
        """For each row of x, over the rows of y other than itself."""
        sums = torch.exp(-(torch.cdist(x, y) / width).square() / 2).sum(1)
        return (sums - 1) / (len(y) - 1) if x is y else sums / len(y)

    qq, qt = mean_kernel(q, q), mean_kernel(q, t)
    pp, pt = mean_kernel(p, p), mean_kernel(p, t)
    difference = (qq - 2 * qt).mean() - (pp - 2 * pt).mean()  # the term within T cancels
    influences = 2 * (qq - qt), 2 * (pp - pt), 2 * (mean_kernel(t, q) - mean_kernel(t, p))
    variance = sum(float(influence.var()) / len(influence) for influence in influences)
    return float(difference) / math.sqrt(variance) if variance else math.nan


def nearest_ratio_share(generated: Tensor, train: Index) -> float:
    """The share of samples whose nearest training point is under a third as far as the second (Yoon et al. 2023)."""
    nearest, second = train.search(generated, 2).distances.unbind(1)
    return float((3 * nearest < second).double().mean())


def authentic_percent(generated: Tensor, train: Index, spacing: Tensor) -> float:
    """AuthPct (Alaa et al. 2022): the percentage of samples that are authentic.

    A sample is authentic if it is farther from its nearest training point than that point's `spacing`, which is the
    distance to its own nearest neighbour.
    """
    distances, nearest = train.search(generated, 1)
    is_authentic = distances[:, 0] > spacing[nearest[:, 0]]
    return 100 * float(is_authentic.double().mean())
