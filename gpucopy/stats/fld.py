"""Feature Likelihood Divergence (Jiralerspong et al. 2023, arXiv:2302.04440), with the settings of the authors' code.

The m samples g_j are the centres of a Gaussian mixture, p(x) = (1/m) Σ_j N(x; g_j, σ_j² I), whose variances are
fitted to the training set. A sample that copies a training point gets a tiny variance, and explains nothing else.
With NLL(X) for the mean of −log p(x) / d over a set X:

    FLD = 100 (NLL(held-out) − the same NLL with training points in place of the samples)
    gap = 100 (NLL(train) − NLL(held-out))
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpucopy.errors import InputError
from gpucopy.features import check_count
from gpucopy.hardware import exact_math, fits_on, inner_products, tiling
from gpucopy.randomness import seeded_sample
from gpucopy.search import pair_distances
from gpucopy.stats.moments import chunks, column_sums

# These are the authors' settings. FLD is comparable with published figures only with them.
MAX_SAMPLES = 10_000
BATCH_SIZE = 10_000
LEARNING_RATE = 0.5
MIN_EPOCHS, MAX_EPOCHS = 7, 50
TOLERANCE, PATIENCE = 5e-4, 4  # the fit ends when the loss is within TOLERANCE of the PATIENCE losses before it
START_OFFSET = 1e-3  # added to the squared distance from which a variance starts, which may be zero
LOG_VARIANCE_LIMIT = 40
BACKGROUND_SHRINK = 0.9  # of distances to the background component

BLOCK_ROWS = 512  # points whose distances come from one matrix product
MAX_KEPT_BYTES = 2**31  # distances are kept between epochs up to this size, which holds 50,000 × 10,000
CANCELLATION = 1e-3  # under this share of a squared norm, a squared distance from a float32 product has few digits
NEGLIGIBLE_LOG2 = -100  # smaller densities are raised to this, because subnormal floats are slow


@dataclass(frozen=True)
class FeatureLikelihood:
    fld: float  # lower is better; unseen real images get about 0
    gap: float  # the generalisation gap: the more negative, the more the samples overfit the training set

    def by_name(self) -> dict[str, float]:
        """Under the keys that reports, logs and benchmarks use."""
        return {"fld": self.fld, "fld_gap": self.gap}


@dataclass(frozen=True)
class Mixture:
    centres: Tensor  # (m, d), standardised
    log_variances: Tensor  # (m,)
    train_nll: float  # on the points that it was fitted to
    epochs: int


class FLDReference:
    """The real side of FLD, from checked features. The baseline is fitted once for each number of samples."""

    def __init__(self, train: Tensor, heldout: Tensor, seed: int, device: torch.device) -> None:
        check_count(len(train), "train", 2)
        check_count(len(heldout), "heldout", 2)
        self.train, self.heldout, self.seed, self.device = train, heldout, seed, device

        # Features are standardised by the held-out set. One that is constant there has no scale, and is left out.
        self._varying = (heldout.amax(0) > heldout.amin(0)).nonzero()[:, 0].to(device)
        if not len(self._varying):
            raise InputError("the held-out images all have the same features")
        self._mean = column_sums(heldout, device) / len(heldout)
        squares = torch.zeros_like(self._mean)
        for part in chunks(heldout, device):
            squares += (part - self._mean).square().sum(0)
        self._std = (squares / (len(heldout) - 1)).sqrt()

        self._shuffled = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
        self._baselines: dict[int, float] = {}

    @exact_math()
    def score(self, generated: Tensor) -> FeatureLikelihood:
        mixture = self.fit(generated, seeded_sample(len(generated), MAX_SAMPLES, self.seed), self._shuffled)
        heldout_nll = self._heldout_nll(mixture)
        baseline_nll = self._baseline_nll(len(mixture.centres))
        return FeatureLikelihood(fld=100 * (heldout_nll - baseline_nll), gap=100 * (mixture.train_nll - heldout_nll))

    def _baseline_nll(self, samples: int) -> float:
        """What a perfect generator would get: some training points are the centres, and the rest fit the variances."""
        count = min(samples, len(self.train) // 2)
        if count not in self._baselines:
            mixture = self.fit(self.train, self._shuffled[:count], self._shuffled[count:])
            self._baselines[count] = self._heldout_nll(mixture)
        return self._baselines[count]

    def _heldout_nll(self, mixture: Mixture) -> float:
        blocks = self._distances(self.heldout, torch.arange(len(self.heldout)), mixture.centres)
        return _nll(blocks, mixture.log_variances, len(self._varying))

    def fit(self, points: Tensor, centre_rows: Tensor, train_rows: Tensor) -> Mixture:
        """Centre a mixture on `points[centre_rows]`, and fit its variances to `train[train_rows]` with Adam.

        During the fit, one more component of weight 1 lies at the training points' mean. This background explains
        the points that are far from every centre, which would otherwise inflate the variances.
        """
        centres = self._standardised(points, centre_rows)
        count, dimensions = centres.shape
        train_mean = centres.new_zeros((1, dimensions), dtype=torch.float64)
        for rows in train_rows.split(BLOCK_ROWS):
            train_mean += self._standardised(self.train, rows).sum(0) / len(train_rows)
        with_background = torch.cat([centres, train_mean.float()])
        log_weights = centres.new_full((count + 1,), -math.log(count), dtype=torch.float64)
        log_weights[-1] = 0

        batches = train_rows.split(BATCH_SIZE)

        def measure(batch: int) -> Iterator[Tensor]:
            for block in self._distances(self.train, batches[batch], with_background):
                block[:, -1] *= BACKGROUND_SHRINK**2
                yield block

        size = 4 * len(train_rows) * len(with_background)
        distances: Callable[[int], Iterable[Tensor]] = measure
        if size <= MAX_KEPT_BYTES and fits_on(self.device, size):
            distances = functools.cache(lambda batch: list(measure(batch)))

        def distances_to_centres() -> Iterator[Tensor]:
            return (block[:, :-1] for batch in range(len(batches)) for block in distances(batch))

        # Each variance starts where it best explains its centre's nearest point. The background's starts at 1.
        nearest = centres.new_full((count,), torch.inf)
        for block in distances_to_centres():
            torch.minimum(nearest, block.amin(0), out=nearest)
        log_variances = torch.zeros_like(log_weights)
        log_variances[:-1] = ((nearest.double() + START_OFFSET) / dimensions).log()

        epochs = _optimise(log_variances, log_weights, distances, len(batches), dimensions)
        train_nll = _nll(distances_to_centres(), log_variances[:-1], dimensions)
        return Mixture(centres, log_variances[:-1], train_nll, epochs)

    def _standardised(self, points: Tensor, rows: Tensor) -> Tensor:
        chosen = points[rows.to(points.device)].to(self.device)
        return ((chosen - self._mean) / self._std).float().index_select(1, self._varying)

    def _distances(self, points: Tensor, rows: Tensor, centres: Tensor) -> Iterator[Tensor]:
        """Squared distances from `points[rows]` to the centres, in blocks of shape (BLOCK_ROWS, m)."""
        centre_squares = centres.square().sum(1)
        for block_rows in rows.split(BLOCK_ROWS):
            block = self._standardised(points, block_rows)
            squares = block.square().sum(1, keepdim=True)
            distances = inner_products(-2 * block, centres).add_(squares).add_(centre_squares)

            # A copy's distance sets its variance, so pairs that the product cannot resolve are measured directly.
            limits = CANCELLATION * squares
            affected = (distances.amin(1, keepdim=True) <= limits).nonzero()[:, 0]
            pairs, columns = (distances[affected] <= limits[affected]).nonzero(as_tuple=True)
            if len(pairs):
                exact = pair_distances(block, centres, affected[pairs], columns)
                distances[affected[pairs], columns] = exact.square().float()
            yield distances


def _optimise(
    log_variances: Tensor,
    log_weights: Tensor,
    distances: Callable[[int], Iterable[Tensor]],
    batches: int,
    dimensions: int,
) -> int:
    """Minimise the NLL by changing `log_variances` in place. Returns the number of epochs that it took."""
    optimiser = torch.optim.Adam([log_variances], lr=LEARNING_RATE)
    losses: list[float] = []
    while not _has_converged(losses):
        epoch_loss = log_variances.new_zeros(())
        for batch in range(batches):
            loss, log_variances.grad = _loss_and_gradient(distances(batch), log_variances, log_weights, dimensions)
            optimiser.step()
            log_variances.clamp_(-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT)
            epoch_loss += loss / batches
        losses.append(float(epoch_loss))
    return len(losses)


def _has_converged(losses: list[float]) -> bool:
    if len(losses) < MIN_EPOCHS:
        return False
    change = max(abs(losses[-1] - earlier) for earlier in losses[-1 - PATIENCE :])
    return change < TOLERANCE or len(losses) >= MAX_EPOCHS


def _densities(
    blocks: Iterable[Tensor], log_variances: Tensor, log_weights: Tensor | float, dimensions: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Evaluate log(w_j N(x_i; g_j, σ_j² I)) = log w_j − (d/2) log(2πσ_j²) − D_ij / (2σ_j²), a few rows at a time.

    Yields the squared distances D (rows, m), the densities over each row's largest (rows, m), and the natural
    logarithm of that largest (rows,).
    """
    # In base 2, because torch's exp2 is much faster on a CPU than its exp.
    offsets = (log_weights - dimensions / 2 * (log_variances + math.log(2 * math.pi))) / math.log(2)
    slopes = -(-log_variances).exp() / 2 / math.log(2)
    offsets, slopes = offsets.float(), slopes.float()
    rows = max(1, 2 * tiling(log_variances.device).values // len(log_variances))
    for block in blocks:
        for distances in block.split(rows):
            logs = torch.addcmul(offsets, distances, slopes)
            largest = logs.amax(1, keepdim=True)
            relative = logs.sub_(largest).clamp_(min=NEGLIGIBLE_LOG2).exp2_()
            yield distances, relative, largest[:, 0].double() * math.log(2)


def _nll(blocks: Iterable[Tensor], log_variances: Tensor, dimensions: int) -> float:
    """The mean negative log-likelihood for each dimension, under components of equal weight."""
    total, count = log_variances.new_zeros(()), 0
    for _, relative, log_largest in _densities(blocks, log_variances, -math.log(len(log_variances)), dimensions):
        total -= (log_largest + relative.sum(1).log()).sum()
        count += len(relative)
    return float(total) / (count * dimensions)


def _loss_and_gradient(
    blocks: Iterable[Tensor], log_variances: Tensor, log_weights: Tensor, dimensions: int
) -> tuple[Tensor, Tensor]:
    """A batch's NLL and its gradient, in one pass and without autograd's (n, m) intermediates.

    With r_ij for component j's share of point i's density, ∂NLL/∂log σ_j² = Σ_i r_ij (d − D_ij / σ_j²) / (2nd).
    """
    log_likelihood, count = log_variances.new_zeros(()), 0
    shares = torch.zeros_like(log_variances)  # Σ_i r_ij
    weighted_distances = torch.zeros_like(log_variances)  # Σ_i r_ij D_ij
    for distances, relative, log_largest in _densities(blocks, log_variances, log_weights, dimensions):
        totals = relative.sum(1)
        log_likelihood += (log_largest + totals.log()).sum()
        count += len(totals)
        normalisers = totals.reciprocal()
        shares += normalisers @ relative
        weighted_distances += normalisers @ relative.mul_(distances)
    scale = count * dimensions
    gradient = (dimensions * shares - weighted_distances / log_variances.exp()) / (2 * scale)
    return -log_likelihood / scale, gradient
