"""The metrics that a benchmark can ask for. Each maps a trial to named values.

A value whose name ends in `_detects` is 1 if a test reports copying, and otherwise 0.
"""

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
from gpucopy.hardware import exact_math
from gpucopy.search import Index
from gpucopy.stats import balls, baselines
from gpucopy.stats.ct import Z_ONE_SIDED, CTResult

Values = dict[str, float]
LIKELIHOOD_POINTS = 2000  # of each real set
CLUSTERS = 20  # for the tests that compare histograms


@dataclass(frozen=True)
class Trial:
    """One draw of samples, with the real data to judge it by."""

    data: Data
    draw: Draw
    samples: Embedded
    seed: int

    @functools.cached_property
    def ct_result(self) -> CTResult:
        return self.data.ct.test(self.samples.features)

    @functools.cached_property
    @exact_math()
    def projected(self) -> Tensor:
        """The samples in C_T's space, where Meehan et al. run their baselines too."""
        return self.data.ct.project(self.samples.features)


def copy_rate(trial: Trial) -> Values:
    found = trial.data.reference.find_copies(trial.samples)
    values = {
        "copy_rate": found.rate,
        "copy_rate_detects": float(found.rate > 0),
        "detection_limit": found.detection_limit,
    }
    if (truth := trial.draw.sources) is not None:
        values["true_rate"] = rate = float(np.mean(truth >= 0))
        values["interval_covers"] = float(found.interval[0] <= rate <= found.interval[1])
        if found.copies:
            values["flags_right"] = float(np.mean([truth[copy.index] == copy.source for copy in found.copies]))
    return values


def _ct_values(name: str, result: CTResult) -> Values:
    one_sided_pvalue = result.pvalue / 2
    detects = result.statistic < 0 and one_sided_pvalue < 0.05
    return {name: result.statistic, f"{name}_detects": float(detects)}


def ct(trial: Trial) -> Values:
    return _ct_values("ct", trial.ct_result)


def modified_ct(trial: Trial) -> Values:
    return _ct_values("modified_ct", trial.data.ct.modified_test(trial.samples.features))


def cell_z(trial: Trial) -> Values:
    cells = trial.ct_result.cells
    return {f"cell_z/{number}": cell.z_u for number, cell in enumerate(cells) if cell.z_u is not None}


@exact_math()
def data_copy_detect(trial: Trial) -> Values:
    """One half of the samples finds the balls, and the other measures the share that falls in them."""
    train, device = trial.data.ct.train, trial.data.reference.device
    gamma = 0.5 / len(train)

    def measure_training_set() -> balls.Balls:
        index = Index(train, device=device)
        dimension = max(1, round(balls.intrinsic_dimension(index, 0)))
        return balls.Balls(index, dimension, balls.NEIGHBOURHOOD, gamma)

    training_balls = trial.data.remember("balls", measure_training_set)
    first, second = (Index(half, device=device) for half in balls.halves(trial.projected, trial.seed))
    (radii,) = training_balls.radii(first, [(balls.LAMBDA, gamma)])
    return {"data_copy_detect": float(training_balls.covered(second, radii).double().mean())}


def frechet_distance(trial: Trial) -> Values:
    return {"frechet_distance": trial.data.quality.frechet_distance(trial.samples.features)}


def kernel_distance(trial: Trial) -> Values:
    return {"kernel_distance": trial.data.quality.kernel_distance(trial.samples.features, seed=trial.seed).mean}


def precision_recall(trial: Trial) -> Values:
    return dataclasses.asdict(trial.data.quality.precision_recall(trial.samples.features))


def fld(trial: Trial) -> Values:
    # The study's seed, not the draw's, so that all draws share one baseline.
    seed = trial.data.settings.seed
    return trial.data.quality.feature_likelihood_divergence(trial.samples.features, seed).by_name()


def inception_score(trial: Trial) -> Values:
    embedder = trial.data.reference.embedder
    if not embedder.has_logits:
        raise InputError(f"the metric inception_score needs the backbone inception, not {embedder.name}")
    logits = embedder.logits(trial.samples.features)
    return {"inception_score": trial.data.quality.inception_score(logits, trial.data.settings.seed).mean}


def two_sample_nn(trial: Trial) -> Values:
    train = trial.data.ct.train
    on_generated, on_train = baselines.two_sample_accuracy(trial.projected, train, trial.seed)
    accuracy = (on_generated + on_train) / 2
    # The 2n outcomes would have a variance of 1 / 8n if they were independent. Mutual neighbours at most double it.
    standard_error = math.sqrt(1 / (4 * min(len(trial.samples), len(train))))
    detects = (accuracy - 0.5) / standard_error < -Z_ONE_SIDED
    return {"nn_accuracy_generated": on_generated, "nn_accuracy_train": on_train, "nn_detects": float(detects)}


def binning(trial: Trial) -> Values:
    return {"bins_differing": baselines.binning(trial.projected, trial.data.ct.train, CLUSTERS, trial.seed)}


def precision_recall_curve(trial: Trial) -> Values:
    curve = baselines.precision_recall_curve(trial.projected, trial.data.ct.train, CLUSTERS, trial.seed)
    return {"prd_precision": baselines.best_f_score(*curve, 1 / 8), "prd_recall": baselines.best_f_score(*curve, 8)}


def relative_mmd(trial: Trial) -> Values:
    z = baselines.relative_mmd_z(trial.projected, trial.data.ct.train, trial.data.ct.heldout, trial.seed)
    return {"mmd_z": z, "mmd_detects": float(z < -Z_ONE_SIDED)}


def likelihood_gap(trial: Trial) -> Values:
    log_likelihood = trial.draw.log_likelihood
    if log_likelihood is None or trial.data.heldout is None:
        return {}
    on_train = log_likelihood(trial.data.train[:LIKELIHOOD_POINTS])
    on_heldout = log_likelihood(trial.data.heldout[:LIKELIHOOD_POINTS])
    return {"likelihood_gap": on_train - on_heldout, "heldout_likelihood": on_heldout}


def auth_pct(trial: Trial) -> Values:
    index = trial.data.index
    spacing = trial.data.remember("spacing", lambda: index.search_others(None, 1).distances[:, 0])
    return {"auth_pct": baselines.authentic_percent(trial.samples.features, index, spacing)}


def nearest_ratio(trial: Trial) -> Values:
    return {"nearest_ratio": baselines.nearest_ratio_share(trial.samples.features, trial.data.index)}


_WITH_HELDOUT = (
    ct,
    modified_ct,
    cell_z,
    fld,
    data_copy_detect,
    two_sample_nn,
    binning,
    precision_recall_curve,
    relative_mmd,
)
_OTHERS = (
    copy_rate,
    frechet_distance,
    kernel_distance,
    precision_recall,
    inception_score,
    likelihood_gap,
    auth_pct,
    nearest_ratio,
)

METRICS: dict[str, Callable[[Trial], Values]] = {metric.__name__: metric for metric in _OTHERS + _WITH_HELDOUT}
NEED_HELDOUT = {metric.__name__ for metric in _WITH_HELDOUT}
