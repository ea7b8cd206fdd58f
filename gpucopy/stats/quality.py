"""The quality metrics on features: their public functions, and `QualityReference`, which keeps the real side."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpucopy.distributed.sharded import Sharded, Table
from gpucopy.errors import InputError
from gpucopy.features import Features, check_count, check_sets
from gpucopy.hardware import Device, exact_math
from gpucopy.memory import retry_smaller
from gpucopy.search import Index
from gpucopy.search.merging import ShardedIndex
from gpucopy.settings import check_whole
from gpucopy.stats import kid
from gpucopy.stats.fld import FeatureLikelihood, FLDReference
from gpucopy.stats.frechet import Gaussian
from gpucopy.stats.kid import SUBSET_SIZE, SUBSETS, KernelDistance

K = 3  # the neighbour that a ball reaches, as in Kynkäänniemi et al.
SPLITS = 10  # the parts over which an Inception Score is averaged, as in Salimans et al.


@dataclass(frozen=True)
class PrecisionRecall:
    precision: float  # the share of samples inside some real point's ball
    recall: float  # the share of real points inside some sample's ball
    density: float  # the mean number of real balls around a sample, over k
    coverage: float  # the share of real balls that hold a sample


@dataclass(frozen=True)
class InceptionScore:
    mean: float
    std: float  # over the splits


class QualityFigures(NamedTuple):
    values: dict[str, float]  # all finite
    left_out: dict[str, str]  # a metric's name for people: why it has no value


class QualityReference:
    """The real side of the quality metrics, from checked features. Each part is prepared on first use, and kept.

    Only FLD needs `heldout`. A method raises `InputError` if a set is too small for it. If `real` is divided among
    ranks, all of them make the same calls, and `gather` puts it together for FLD.
    """

    def __init__(
        self,
        real: Table,
        backend: str,
        device: torch.device,
        heldout: Tensor | None = None,
        gather: Callable[[Sharded], Tensor] = Sharded.whole,
    ) -> None:
        self._gather = gather
        self.real, self.backend, self.device, self.heldout = Sharded.of(real), backend, device, heldout
        self._radii: dict[int, Tensor] = {}  # by k
        self._fld: dict[int, FLDReference] = {}  # by seed

    @functools.cached_property
    def _index(self) -> ShardedIndex:
        return ShardedIndex(self.real, self.backend, self.device)

    @functools.cached_property
    def _gaussian(self) -> Gaussian:
        return Gaussian.fit(self.real, self.device)

    def _check_counts(self, generated: Tensor, minimum: int) -> None:
        check_count(len(generated), "generated", minimum)
        check_count(len(self.real), "real", minimum)

    def figures(self, generated: Tensor, seed: int = 0, logits: Features | None = None) -> QualityFigures:
        """Every figure that the data allow. The Inception Score is among them if the samples' `logits` are given."""
        metrics: dict[str, Callable[[], dict[str, float]]] = {
            "Fréchet distance": lambda: {"frechet_distance": self.frechet_distance(generated)},
            "KID": lambda: {"kernel_distance": self.kernel_distance(generated, seed=seed).mean},
            "Precision, recall, density and coverage": lambda: dataclasses.asdict(self.precision_recall(generated)),
            "FLD": lambda: self.feature_likelihood_divergence(generated, seed).by_name(),
        }
        if logits is not None:
            metrics["Inception Score"] = lambda: {"inception_score": self.inception_score(logits, seed).mean}

        figures = QualityFigures({}, {})
        for name, compute in metrics.items():
            try:
                values = compute()
            except InputError as error:
                figures.left_out[name] = str(error)
                continue
            if all(map(math.isfinite, values.values())):
                figures.values.update(values)
            else:
                figures.left_out[name] = "the features are so large that it overflows"
        return figures

    @exact_math()
    def frechet_distance(self, generated: Tensor) -> float:
        self._check_counts(generated, 2)
        return Gaussian.fit(generated, self.device).distance(self._gaussian)

    @exact_math()
    def kernel_distance(
        self, generated: Tensor, subsets: int = SUBSETS, subset_size: int = SUBSET_SIZE, seed: int = 0
    ) -> KernelDistance:
        self._check_counts(generated, 2)
        return kid.estimate(generated, self.real, subsets, subset_size, seed, self.device)

    @exact_math()
    def precision_recall(self, generated: Tensor, k: int = K) -> PrecisionRecall:
        self._check_counts(generated, k + 1)
        if k not in self._radii:
            self._radii[k] = _own_ball_radii(self._index, k)
        # Each rank counts for its own real points, and the counts are added up.
        real, real_radii, add_up = self.real.own, self._radii[k], self.real.ranks.sum
        samples = ShardedIndex(Sharded.of(generated), self.backend, self.device)

        # Density and coverage use open balls. The search tests closed ones, so it gets the next smaller radius.
        open_radii = real_radii.nextafter(real_radii.new_tensor(-math.inf))
        own_balls_per_sample, samples_per_ball = _count_members(samples.own, real, open_radii)
        balls_per_sample = add_up(own_balls_per_sample)
        density = int(balls_per_sample.sum()) / (k * len(generated))
        coverage = int(add_up(samples_per_ball.count_nonzero())) / len(self.real)

        # Precision and recall use closed balls. Only a sample that is in no open ball needs a second look.
        outside = generated[(balls_per_sample == 0).to(generated.device)]
        precise = len(generated) - len(outside)
        if len(outside):
            on_a_boundary, _ = _count_members(Index(outside, self.backend, self.device), real, real_radii)
            precise += int(add_up(on_a_boundary).count_nonzero())
        balls_per_real_point, _ = _count_members(self._index.own, generated, _own_ball_radii(samples, k))
        recall = int(add_up(balls_per_real_point.count_nonzero())) / len(self.real)
        return PrecisionRecall(precise / len(generated), recall, density, coverage)

    @exact_math()
    def feature_likelihood_divergence(self, generated: Tensor, seed: int = 0) -> FeatureLikelihood:
        if self.heldout is None:
            raise InputError("FLD needs held-out images")
        if seed not in self._fld:
            # The fit magnifies rounding, so sums over ranks would change FLD. Each rank fits on the whole set.
            self._fld[seed] = FLDReference(self._gather(self.real), self.heldout, seed, self.device)
        return retry_smaller(lambda: self._fld[seed].score(generated))

    def inception_score(self, logits: Features, seed: int = 0) -> InceptionScore:
        return inception_score(logits, seed=seed, device=self.device)


def _own_ball_radii(points: ShardedIndex, k: int) -> Tensor:
    """For this rank's points, the distance to the k-th nearest neighbour. The first answer is the point itself."""
    radii = points.search(points.table, k + 1).distances[:, k]
    return radii[points.table.own_rows.to(radii.device)]


def _count_members(points: Index, centres: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
    """How many closed balls hold each point, and how many points each ball holds."""
    per_point = torch.zeros(len(points.database), dtype=torch.int64, device=points.device)
    per_ball = torch.zeros(len(centres), dtype=torch.int64, device=points.device)

    def count(balls: Tensor, members: Tensor) -> None:
        per_ball.index_add_(0, balls, torch.ones_like(balls))
        per_point.index_add_(0, members, torch.ones_like(members))

    points.visit_balls(centres, radii, count)
    return per_point, per_ball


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

    Each point has a ball that reaches its k-th nearest neighbour in its own set. As in their authors' code, the
    balls are closed for precision and recall, and open for density and coverage.

    >>> points = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
    >>> precision_recall(points, real=points)
    PrecisionRecall(precision=1.0, recall=1.0, density=1.0, coverage=1.0)
    """
    check_whole("k", k)
    reference, samples = _prepare(generated, real, backend, device)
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
    check_whole("seed", seed, minimum=0)
    reference, samples = _prepare(generated, real, "auto", device)
    return reference.kernel_distance(samples, subsets, subset_size, seed)


def feature_likelihood_divergence(
    generated: Features, *, train: Features, heldout: Features, seed: int = 0, device: Device = None
) -> FeatureLikelihood:
    """FLD and its generalisation gap (Jiralerspong et al. 2023). Poor, narrow and copied samples all raise FLD.

    FLD is defined on at most 10,000 samples. Of a larger set, `seed` chooses that many.

    >>> train, heldout = torch.randn(2, 200, 16, generator=torch.Generator().manual_seed(0))
    >>> copied = feature_likelihood_divergence(train + 0.01, train=train, heldout=heldout)
    >>> copied.fld > 100, copied.gap < -100
    (True, True)
    """
    check_whole("seed", seed, minimum=0)
    chosen, (samples, real, unseen) = check_sets(device, 1, generated=generated, train=train, heldout=heldout)
    return QualityReference(real, "auto", chosen, unseen).feature_likelihood_divergence(samples, seed)


@exact_math()
def inception_score(logits: Features, *, splits: int = SPLITS, seed: int = 0, device: Device = None) -> InceptionScore:
    """exp(mean_x KL(p(y|x) ‖ p(y))) on a classifier's logits (n, classes) for the samples (Salimans et al. 2016).

    The samples are shuffled, in case they are sorted by class, and the score is averaged over `splits` equal parts.

    >>> certain = 100 * torch.eye(4).repeat(50, 1)
    >>> round(inception_score(certain, splits=1).mean, 6)
    4.0
    """
    check_whole("splits", splits)
    check_whole("seed", seed, minimum=0)
    # A part with a single sample would always score 1.
    chosen, (checked,) = check_sets(device, 2 * splits, logits=logits)
    count = len(checked)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(count)).to(checked.device)
    scores = []
    for split in range(splits):
        rows = order[split * count // splits : (split + 1) * count // splits]
        conditional = checked[rows].to(chosen, torch.float64).softmax(1)  # p(y|x): (rows, classes)
        marginal = conditional.mean(0)  # p(y)
        # The mean divergence equals the marginal's entropy less the mean conditional entropy.
        divergence = torch.special.entr(marginal).sum() - torch.special.entr(conditional).sum(1).mean()
        scores.append(divergence.exp())
    std, mean = torch.std_mean(torch.stack(scores), correction=0)
    return InceptionScore(float(mean), float(std))
