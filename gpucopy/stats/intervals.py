"""95% confidence intervals for the mean of a metric over draws of samples, and for the difference of two means."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy import stats

CONFIDENCE = 0.95


class Interval(NamedTuple):
    low: float
    high: float


def mean_interval(values: Sequence[float], jackknifed: Sequence[float] = ()) -> Interval | None:
    """Student's interval for the mean of `values`, which come from independent draws. None if nothing shows a spread.

    `jackknifed` holds the metric on one of those draws, with each of several equal groups of its samples left out in
    turn. Their sum of squared deviations is, on average, at least the variance of the metric without one group
    (Efron and Stein 1981), whether or not the metric is smooth. Unlike the bootstrap, this repeats no sample;
    repeats would bias the Fréchet distance, KID, recall and coverage.

    The two estimates of a draw's variance are pooled by their degrees of freedom.
    """
    estimates = []  # pairs of a variance and its degrees of freedom
    if len(values) > 1:
        estimates.append((statistics.variance(values), len(values) - 1))
    if len(jackknifed) > 1:
        estimates.append((len(jackknifed) * statistics.pvariance(jackknifed), len(jackknifed) - 1))
    if not estimates:
        return None
    freedom = sum(degrees for _, degrees in estimates)
    variance = sum(variance * degrees for variance, degrees in estimates) / freedom
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom)) * math.sqrt(variance / len(values))
    mean = statistics.fmean(values)
    return Interval(mean - margin, mean + margin)


def share_interval(share: float, trials: int) -> Interval:
    """The exact binomial interval (Clopper and Pearson 1934). It has a width even when no trial, or every one, hit."""
    low, high = stats.binomtest(round(share * trials), trials).proportion_ci(CONFIDENCE)
    return Interval(float(low), float(high))


def difference_interval(first: float, of_first: Interval, second: float, of_second: Interval) -> Interval:
    """For `first − second`, from independent estimates with intervals that may be lopsided (Zou and Donner 2008)."""
    below = math.hypot(first - of_first.low, of_second.high - second)
    above = math.hypot(of_first.high - first, second - of_second.low)
    return Interval(first - second - below, first - second + above)
