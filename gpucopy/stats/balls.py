"""Data_Copy_Detect of Bhattacharjee, Dasgupta and Chaudhuri (2023), arXiv:2302.13181.

A sample copies the training point x if it lies in a ball B around x with q(B) ≥ λ p(B) and p(B) ≤ γ, where q is the
generator's distribution and p the data's. Let r_b be the radius around x that holds b of the n training points. From
r_b up, p(B(x, r)) is the share of the training points in B. Below, it is (b / n) (r / r_b)^k, in k dimensions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpucopy.errors import InputError
from gpucopy.features import Features, check_count, check_sets
from gpucopy.hardware import Device, exact_math
from gpucopy.randomness import seeded_sample
from gpucopy.search import Index, pair_distances
from gpucopy.settings import check_whole

LAMBDA, NEIGHBOURHOOD = 20.0, 400  # the paper's λ and b
MIN_TRAIN = 11
BALL_SIGNIFICANCE = 1e-4  # how unlikely the fullest ball must be before `BallRule` flags anything
LOCAL_NEIGHBOURHOOD = 20
VALUES_AT_ONCE = 2**24


@dataclass(frozen=True)
class DataCopyResult:
    rate: float
    tightened_rate: float  # at (λ(1 + ε), γ/(1 + ε))
    loosened_rate: float  # at (λ/(1 + ε), γ(1 + ε))
    lam: float
    gamma: float
    k: float
    radii: Tensor = field(repr=False, compare=False)  # of each training point's ball; NaN where it has none


def intrinsic_dimension(train: Index, seed: int) -> float:
    """Levina and Bickel's maximum-likelihood estimate, over up to 1,000 points and their 20 nearest.

    This is the paper's form. `copies.scores` has one that duplicates do not disturb.
    """
    count, dimensions = train.database.shape
    distances = train.search_others(seeded_sample(count, 1000, seed), min(20, count - 1)).distances
    logs = (distances[:, -1:] / distances[:, :-1]).log()
    logs = logs[logs.isfinite()]  # duplicates say nothing about dimension
    return min(dimensions, float(1 / logs.mean())) if logs.sum() > 0 else float(dimensions)


class Balls:
    """Estimates p(B(x, r)) around training points: by counting above r_b, by the power law (r/r_b)^k below."""

    def __init__(self, train: Index, k: float, b: int, largest_gamma: float) -> None:
        self.train, self.k, self.count = train, k, len(train.database)
        self.b = min(b, self.count)
        depth = min(self.count, max(self.b, int(largest_gamma * self.count) + 1))
        parts = train.database.split(max(1, VALUES_AT_ONCE // depth))
        # (n, depth − b + 1): column j is the radius that holds b + j points, the centre among them.
        self.neighbour_radii = torch.cat(
            [train.search(part, depth).distances[:, self.b - 1 :].clone() for part in parts]
        )

    def mass(self, rows: Tensor, radii: Tensor) -> Tensor:
        """(pairs,): p(B(x, r)) for the training points in `rows`, and their `radii`."""
        by_power_law = self.b * (radii / self.neighbour_radii[rows, 0]) ** self.k
        step = max(1, VALUES_AT_ONCE // self.neighbour_radii.shape[1])
        pieces = zip(rows.split(step), radii.split(step), strict=True)
        columns_within = torch.cat([(self.neighbour_radii[row] <= radius[:, None]).sum(1) for row, radius in pieces])
        by_counting = self.b - 1 + columns_within
        return torch.where(columns_within > 0, by_counting, by_power_law) / self.count

    def radii(self, samples: Index, conditions: list[tuple[float, float]], fewest: int = 1) -> list[Tensor]:
        """For each (λ, γ), (n,): the largest radius at which a ball of `fewest` samples or more meets both.

        It is NaN where there is none. Only the distances to samples need trying.
        """
        largest_gamma = max(gamma for _, gamma in conditions)
        shrinkage = min(1.0, largest_gamma * self.count / self.b) ** (1 / self.k)
        limits = self.neighbour_radii[:, -1] * shrinkage * (1 + 1e-9)  # (n,): beyond these, p(B) > γ
        rows, distances = _members(samples, self.train.database, limits)

        # Each pair of a training point and a sample stands for the ball that just reaches that sample.
        sample_counts = torch.arange(1, len(rows) + 1, device=rows.device) - torch.searchsorted(rows, rows)
        q = sample_counts.double() / len(samples.database)
        p = self.mass(rows, distances)
        found = []
        for lam, gamma in conditions:
            passing = (q >= lam * p) & (p <= gamma) & (sample_counts >= fewest)
            radii = torch.full_like(limits, -1.0).scatter_reduce_(0, rows[passing], distances[passing], "amax")
            found.append(radii.masked_fill_(radii < 0, torch.nan))
        return found

    def covered(self, samples: Index, radii: Tensor) -> Tensor:
        """Which samples lie in the union of the balls."""
        inside = torch.zeros(len(samples.database), dtype=torch.bool, device=samples.device)
        kept = (radii >= 0).nonzero()[:, 0]
        centres = self.train.database[kept.to(self.train.database.device)]
        samples.visit_balls(centres, radii[kept], lambda _, members: inside.index_fill_(0, members, True))
        return inside


class BallRule:
    """The paper's rule for a single draw of any size, which both finds the balls and fills them."""

    def __init__(self, train: Index, k: float) -> None:
        count = len(train.database)
        self.gamma = 0.5 / count
        self.balls = Balls(train, k, min(NEIGHBOURHOOD, max(2, count // 5)), self.gamma)
        self.local = Balls(train, k, LOCAL_NEIGHBOURHOOD, self.gamma)

    def copies(self, samples: Index) -> Tensor:
        """bool (m,): the samples that lie in a ball."""
        pair_count = self.balls.count * len(samples.database)
        fewest = math.ceil(math.log(pair_count) / 2)  # fewer samples come together by luck
        (radii,) = self.balls.radii(samples, [(LAMBDA, self.gamma)], fewest)
        if not self._any_is_significant(samples, radii):
            radii.fill_(torch.nan)
        return self.balls.covered(samples, radii)

    def _any_is_significant(self, samples: Index, radii: Tensor) -> bool:
        """From 400 neighbours, the power law can understate a ball's mass several times over. So some ball must hold
        too many samples for even twice its mass by 20 neighbours.

        Chernoff's bound for a Poisson count c with mean μ is ln P ≤ c − μ − c ln(c / μ).
        """
        rows, centres = (radii >= 0).nonzero()[:, 0], self.balls.train.database
        if not len(rows):
            return False
        balls_of_members, _ = _members(samples, centres[rows.to(centres.device)], radii[rows])
        counts = balls_of_members.bincount(minlength=len(rows))
        means = 2 * len(samples.database) * self.local.mass(rows, radii[rows])
        log_pvalues = counts - means - counts * (counts / means).log()
        is_unlikely = log_pvalues < math.log(BALL_SIGNIFICANCE / len(centres))
        return bool(((counts > 2 * means) & is_unlikely).any())


def _members(samples: Index, centres: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
    """Every ball's number and the distance of each sample in it, sorted by both."""
    pairs: list[tuple[Tensor, Tensor]] = []
    samples.visit_balls(centres, radii, lambda *pair: pairs.append(pair))
    rows, columns = map(torch.cat, zip(*pairs, strict=True))
    home = samples.database.device
    distances = pair_distances(centres.to(home), samples.database, rows.to(home), columns.to(home))
    distances, by_distance = distances.to(rows.device).sort()
    rows, by_row = rows[by_distance].sort(stable=True)
    return rows, distances[by_row]


def halves(samples: Tensor, seed: int) -> list[Tensor]:
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
    return [samples[half.to(samples.device)] for half in order.tensor_split(2)]


def data_copy_detect(
    generated: Features | Callable[[int], Features],
    *,
    train: Features,
    lam: float = LAMBDA,
    gamma: float | None = None,
    k: float | None = None,
    b: int = NEIGHBOURHOOD,
    epsilon: float = 0.1,
    num_samples: int = 200_000,
    seed: int = 0,
    backend: str = "auto",
    device: Device = None,
) -> DataCopyResult:
    """The (λ, γ) copy rate by the algorithm of Bhattacharjee, Dasgupta and Chaudhuri (2023).

    A sample is a copy if it lies in a ball B around a training point with q(B) ≥ λ·p(B) and p(B) ≤ γ. One draw
    from the generator finds the balls, and a second measures the share that falls in them. It needs far more
    samples than training points, and few dimensions; `copy_rate` needs neither.

    Args:
        generated: Samples, which are split at random into the two draws, or a function that returns n fresh ones.
        gamma: By default 0.5 / len(train).
        k: The data's intrinsic dimension. By default it is estimated and rounded.
        b: The training points in the smallest ball whose mass is counted.
        epsilon: How far (λ, γ) are tightened and loosened for the rates that bracket the answer.
        num_samples: The size of each draw from a function.

    >>> train = torch.rand(2000, 2, generator=torch.Generator().manual_seed(0))
    >>> data_copy_detect(train[:10].repeat(100, 1), train=train).rate
    1.0
    """
    check_whole("b", b, minimum=2)
    check_whole("num_samples", num_samples)
    if not (lam > 1 and epsilon >= 0 and (gamma is None or 0 < gamma < 1) and (k is None or k > 0)):
        raise InputError(f"need lam > 1, 0 < gamma < 1, k > 0 and epsilon ≥ 0, not {lam}, {gamma}, {k} and {epsilon}")
    chosen, (real,) = check_sets(device, MIN_TRAIN, train=train)

    def checked(values: Features) -> Tensor:
        _, (_, samples) = check_sets(chosen, 1, train=real, generated=values)
        return samples

    if callable(generated):
        first, second = checked(generated(num_samples)), checked(generated(num_samples))
    else:
        samples = checked(generated)
        check_count(len(samples), "generated", 2)
        first, second = halves(samples, seed)

    gamma = gamma or 0.5 / len(real)
    slack = 1 + epsilon
    conditions = [(lam, gamma), (lam * slack, gamma / slack), (lam / slack, gamma * slack)]
    with exact_math():
        index = Index(real, backend, chosen)
        k = k or max(1, round(intrinsic_dimension(index, seed)))
        balls = Balls(index, k, b, gamma * slack)
        radii = balls.radii(Index(first, backend, chosen), conditions)
        second_draw = Index(second, backend, chosen)
        rate, tightened, loosened = (int(balls.covered(second_draw, each).sum()) / len(second) for each in radii)
    return DataCopyResult(rate, tightened, loosened, lam, gamma, k, radii[0])
