"""The metrics that a benchmark can ask for. Each maps a trial to named values; a `detects` value is 0 or 1."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gpucopy.bench.data import Data
from gpucopy.bench.generators import Draw
from gpucopy.embedding.embedded import Embedded
from gpucopy.errors import InputError
from gpucopy.evaluation.assemble import RealSide
from gpucopy.hardware import exact_math
from gpucopy.search import Index
from gpucopy.stats import balls, baselines
from gpucopy.stats.ct import Z_ONE_SIDED, CTReference, CTResult

Values = dict[str, float]
LIKELIHOOD_POINTS = 2000


@dataclass(frozen=True)
class Trial:
    data: Data
    draw: Draw
    samples: Embedded
    seed: int

    @property
    def real(self) -> RealSide:
        return self.data.reference.real_side

    @property
    def ct(self) -> CTReference:
        if self.real.ct is None:
            raise InputError("this metric needs heldout data")
        return self.real.ct

    @functools.cached_property
    @exact_math()
    def projected(self) -> Tensor:
        """The samples in C_T's space, where Meehan et al. run their baselines too."""
        return self.ct.project(self.samples.features)

    @property
    def index(self) -> Index:
        return self.data.remember("index", lambda: Index(self.real.train.features, device=self.real.device))


def copy_rate(trial: Trial) -> Values:
    _, found = trial.real.find_copies(trial.samples)
    values = {"copy_rate": found.rate, "copy_rate_detects": float(found.rate > 0)}
    if (truth := trial.draw.sources) is not None:
        values["true_rate"] = rate = float(np.mean(truth >= 0))
        values["interval_covers"] = float(found.interval[0] <= rate <= found.interval[1])
        if found.copies:
            values["flags_right"] = float(np.mean([truth[copy.index] == copy.source for copy in found.copies]))
    return values


def _ct_values(name: str, result: CTResult) -> Values:
    return {name: result.statistic, f"{name}_detects": float(result.statistic < 0 and result.pvalue / 2 < 0.05)}


def ct(trial: Trial) -> Values:
    return _ct_values("ct", trial.ct.test(trial.samples.features))


def modified_ct(trial: Trial) -> Values:
    return _ct_values("modified_ct", trial.ct.modified_test(trial.samples.features))


def cell_z(trial: Trial) -> Values:
    cells = trial.ct.test(trial.samples.features).cells
    return {f"cell_z/{number}": cell.z_u for number, cell in enumerate(cells) if cell.z_u is not None}


@exact_math()
def data_copy_detect(trial: Trial) -> Values:
    gamma = 0.5 / len(trial.ct.train)

    def estimate() -> balls.Balls:
        index = Index(trial.ct.train)
        return balls.Balls(index, max(1, round(balls.intrinsic_dimension(index, 0))), balls.NEIGHBOURHOOD, gamma)

    masses, (first, second) = (
        trial.data.remember("balls", estimate),
        map(Index, balls.halves(trial.projected, trial.seed)),
    )
    (radii,) = masses.radii(first, [(balls.LAMBDA, gamma)])
    return {"data_copy_detect": float(masses.covered(second, radii).double().mean())}


def frechet_distance(trial: Trial) -> Values:
    return {"frechet_distance": trial.real.quality.frechet_distance(trial.samples.features)}


def kernel_distance(trial: Trial) -> Values:
    return {"kernel_distance": trial.real.quality.kernel_distance(trial.samples.features, seed=trial.seed).mean}


def precision_recall(trial: Trial) -> Values:
    return dataclasses.asdict(trial.real.quality.precision_recall(trial.samples.features))


def two_sample_nn(trial: Trial) -> Values:
    generated, train = baselines.two_sample_accuracy(trial.projected, trial.ct.train, trial.seed)
    # Mutual nearest neighbours up to double the binomial variance of the 2n outcomes.
    z = ((generated + train) / 2 - 0.5) * 2 * math.sqrt(min(len(trial.samples), len(trial.ct.train)))
    return {"nn_accuracy_generated": generated, "nn_accuracy_train": train, "nn_detects": float(z < -Z_ONE_SIDED)}


def binning(trial: Trial) -> Values:
    return {"bins_differing": baselines.binning(trial.projected, trial.ct.train, 20, trial.seed)}


def precision_recall_curve(trial: Trial) -> Values:
    curve = baselines.precision_recall_curve(trial.projected, trial.ct.train, 20, trial.seed)
    return {"prd_precision": baselines.best_f_score(*curve, 1 / 8), "prd_recall": baselines.best_f_score(*curve, 8)}


def relative_mmd(trial: Trial) -> Values:
    z = baselines.relative_mmd_z(trial.projected, trial.ct.train, trial.ct.heldout, trial.seed)
    return {"mmd_z": z, "mmd_detects": float(z < -Z_ONE_SIDED)}


def likelihood_gap(trial: Trial) -> Values:
    if trial.draw.log_likelihood is None or trial.data.heldout is None:
        return {}
    train, heldout = (
        trial.draw.log_likelihood(each[:LIKELIHOOD_POINTS]) for each in (trial.data.train, trial.data.heldout)
    )
    return {"likelihood_gap": train - heldout, "heldout_likelihood": heldout}


def auth_pct(trial: Trial) -> Values:
    spacing = trial.data.remember("spacing", lambda: trial.index.search_others(None, 1).distances[:, 0])
    return {"auth_pct": baselines.authentic_percent(trial.samples.features, trial.index, spacing)}


def nearest_ratio(trial: Trial) -> Values:
    return {"nearest_ratio": baselines.nearest_ratio_share(trial.samples.features, trial.index)}


METRICS: dict[str, Callable[[Trial], Values]] = {
    metric.__name__: metric
    for group in (
        (copy_rate, ct, modified_ct, cell_z, data_copy_detect),
        (frechet_distance, kernel_distance, precision_recall),
        (two_sample_nn, binning, precision_recall_curve, relative_mmd, likelihood_gap, auth_pct, nearest_ratio),
    )
    for metric in group
}
