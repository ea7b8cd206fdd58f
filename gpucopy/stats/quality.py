"""Quality metrics on features: the Fréchet distance, KID, precision and recall, density and coverage."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from gpucopy.features import Features, check_count, check_sets
from gpucopy.hardware import Device, exact_math, inner_products
from gpucopy.randomness import seeded_sample
from gpucopy.search import Index
from gpucopy.settings import check_whole
from gpucopy.stats.moments import mean_and_covariance

K, SUBSETS, SUBSET_SIZE = 3, 100, 1000  # torch-fidelity's defaults


@dataclass(frozen=True)
class PrecisionRecall:
    precision: float  # the share of samples inside some real point's ball
    recall: float  # the share of real points inside some sample's ball
    density: float  # the mean number of real balls around a sample, over k
    coverage: float  # the share of real balls that hold a sample


@dataclass(frozen=True)
class KernelDistance:
    mean: float
    std: float  # over the subsets


class QualityReference:
    """The real side of the quality metrics, prepared once from checked features."""

    def __init__(self, real: Tensor, backend: str, device: torch.device) -> None:
        self.real, self.backend, self.device = real, backend, device
        self._radii: dict[int, Tensor] = {}

    @functools.cached_property
    def _index(self) -> Index:
        return Index(self.real, self.backend, self.device)

    @functools.cached_property
    def _gaussian(self) -> tuple[Tensor, Tensor]:
        return _mean_and_root(self.real, self.device)

    @exact_math()
    def frechet_distance(self, generated: Tensor) -> float:
        (real_mean, real_root), (mean, root) = self._gaussian, _mean_and_root(generated, self.device)
        # tr (Σ₁Σ₂)^½ is the sum of the singular values of R₁ᵀR₂, which cannot be complex.
        cross = root.T @ real_root if root.shape[1] <= real_root.shape[1] else real_root.T @ root
        overlap = _denoised(torch.linalg.eigvalsh(cross @ cross.T)).sqrt().sum()
        squares = (mean - real_mean).square().sum() + root.square().sum() + real_root.square().sum()
        return max(0.0, float(squares - 2 * overlap))

    @exact_math()
    def precision_recall(self, generated: Tensor, k: int = K) -> PrecisionRecall:
        samples = Index(generated, self.backend, self.device)
        if k not in self._radii:
            self._radii[k] = _ball_radii(self._index, k)
        in_real_ball, per_real_ball = _occupancy(samples, self.real, self._radii[k])
        recalled, _ = _occupancy(self._index, generated, _ball_radii(samples, k))
        precision, recall, coverage = (int(n.count_nonzero()) / len(n) for n in (in_real_ball, recalled, per_real_ball))
        return PrecisionRecall(precision, recall, int(per_real_ball.sum()) / (k * len(generated)), coverage)

    @exact_math()
    def kernel_distance(
        self, generated: Tensor, subsets: int = SUBSETS, subset_size: int = SUBSET_SIZE, seed: int = 0
    ) -> KernelDistance:
        size = min(subset_size, len(generated), len(self.real))
        estimates = []
        for number in range(1 if size == len(generated) == len(self.real) else subsets):
            x, y = (
                points[seeded_sample(len(points), size, (seed, number, side)).to(points.device)].to(self.device)
                for side, points in enumerate((generated, self.real))
            )
            estimates.append((_sum_within(x) + _sum_within(y)) / (size * (size - 1)) - 2 * _sum_between(x, y) / size**2)
        std, mean = torch.std_mean(torch.stack(estimates), correction=0)
        return KernelDistance(float(mean), float(std))


def _mean_and_root(points: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """The mean, and a root R of the covariance RRᵀ."""
    if len(points) <= points.shape[1]:
        points = points.to(device, torch.float64)
        return points.mean(0), (points - points.mean(0)).T / (len(points) - 1) ** 0.5
    mean, covariance = mean_and_covariance(points, device)
    root, singular = torch.linalg.cholesky_ex(covariance)
    if singular:
        values, vectors = torch.linalg.eigh(covariance)
        root = vectors * _denoised(values).sqrt()
    return mean, root


def _denoised(eigenvalues: Tensor) -> Tensor:
    """Zero what is only rounding: a square root would magnify it."""
    return eigenvalues * (eigenvalues > eigenvalues[-1] * torch.finfo(eigenvalues.dtype).eps)


def _ball_radii(points: Index, k: int) -> Tensor:
    return points.search(points.database, k + 1).distances[:, k]


def _occupancy(points: Index, centres: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
    """How many balls hold each point, and how many points each ball holds."""
    per_point, per_ball = (
        torch.zeros(len(each), dtype=torch.int64, device=points.device) for each in (points.database, centres)
    )

    def count(balls: Tensor, members: Tensor) -> None:
        per_ball.index_add_(0, balls, torch.ones_like(balls))
        per_point.index_add_(0, members, torch.ones_like(members))

    points.visit_balls(centres, radii, count)
    return per_point, per_ball


def _kernel(x: Tensor, y: Tensor) -> Tensor:
    return inner_products(x, y.to(x.dtype)).div_(x.shape[1]).add_(1).pow_(3)


def _sum_between(x: Tensor, y: Tensor) -> Tensor:
    return torch.stack([_kernel(rows, y).sum(1).double().sum() for rows in x.split(1024)]).sum()


def _sum_within(x: Tensor) -> Tensor:
    """Over all pairs of different rows: twice the part above the diagonal."""
    step = 1024 if x.is_cuda else 256
    bands = [_kernel(x[at : at + step], x[at:]).triu_(1).sum(1).double().sum() for at in range(0, len(x), step)]
    return 2 * torch.stack(bands).sum()


def _prepare(generated: Features, real: Features, backend: str, device: Device) -> tuple[QualityReference, Tensor]:
    chosen, (samples, reference) = check_sets(device, 2, generated=generated, real=real)
    return QualityReference(reference, backend, chosen), samples


def frechet_distance(generated: Features, *, real: Features, device: Device = None) -> float:
    """‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½), in float64. On the FID Inception network's features, this is FID.

    >>> points = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
    >>> round(frechet_distance(points + 1, real=points), 4)
    4.0
    """
    reference, samples = _prepare(generated, real, "auto", device)
    return reference.frechet_distance(samples)


def precision_recall(
    generated: Features, *, real: Features, k: int = K, backend: str = "auto", device: Device = None
) -> PrecisionRecall:
    """Precision and recall (Kynkäänniemi et al. 2019), with density and coverage (Naeem et al. 2020).

    Each point has a closed ball that reaches its k-th nearest neighbour in its own set.

    >>> points = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
    >>> precision_recall(points[:50], real=points).precision
    1.0
    """
    check_whole("k", k)
    reference, samples = _prepare(generated, real, backend, device)
    check_count(len(samples), "generated", k + 1)
    check_count(len(reference.real), "real", k + 1)
    return reference.precision_recall(samples, k)


def kernel_distance(
    generated: Features,
    *,
    real: Features,
    subsets: int = SUBSETS,
    subset_size: int = SUBSET_SIZE,
    seed: int = 0,
    device: Device = None,
) -> KernelDistance:
    """KID (Bińkowski et al. 2018): the unbiased MMD² with the kernel (x·y/d + 1)³, over random subsets.

    >>> points = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
    >>> kernel_distance(points + 1, real=points).mean > 1
    True
    """
    check_whole("subsets", subsets)
    check_whole("subset_size", subset_size, minimum=2)
    reference, samples = _prepare(generated, real, "auto", device)
    return reference.kernel_distance(samples, subsets, subset_size, seed)
