"""From a benchmark's measurements to means, their intervals, and the differences between generators."""

import collections
import statistics
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from gpucopy.stats.intervals import Interval, difference_interval, mean_interval, share_interval

# Values that count samples, each with its value when every sample counts.
SHARES_OF_SAMPLES = {"copy_rate": 1, "precision": 1, "nearest_ratio": 1, "auth_pct": 100}
OTHER_SHARES = ("recall", "coverage")
YES_OR_NO = ("_detects", "interval_covers")  # how the names of values end that are 0 or 1 for a draw

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


class Measurement(NamedTuple):
    generator: str
    point: dict[str, Any]  # of its sweep
    seed: int  # the number of the draw
    metric: str
    name: str
    value: float
    seconds: float  # that the metric took


@dataclass
class Outcome:
    """All that was measured of one generator at one point of its sweep."""

    generator: str
    point: dict[str, Any]
    measurements: list[Measurement] = field(default_factory=list)
    draw_sizes: list[int] = field(default_factory=list)
    saved_size: int | None = None  # for a saved set of samples: how many it holds
    jackknifed: list[dict[str, float]] = field(default_factory=list)  # the first draw's values without each group


class Mean(NamedTuple):
    generator: str
    point: dict[str, Any]
    name: str
    mean: float
    std: float  # over the draws; 0 if there is only one
    interval: Interval | None  # for the mean over all draws of this size that the generator could give
    draws: int
    samples: int  # in the smallest draw


class Difference(NamedTuple):
    """A generator's mean less the baseline's."""

    generator: str
    point: dict[str, Any]
    baseline: str
    name: str
    difference: float
    interval: Interval | None

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and not self.interval.low <= 0 <= self.interval.high


class Summary(NamedTuple):
    means: list[Mean]
    differences: list[Difference]
    notes: list[str]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def summarise(outcomes: list[Outcome]) -> Summary:
    """Each generator without a sweep is a baseline for all that come after it."""
    means = [_means(outcome) for outcome in outcomes]
    differences, notes = [], []
    for number, outcome in enumerate(outcomes):
        if not outcome.point:
            for later in means[number + 1 :]:
                differences += [_difference(later[name], base) for name, base in means[number].items() if name in later]
        if outcome.saved_size and outcome.saved_size > (used := sum(outcome.draw_sizes)):
            notes.append(f"{outcome.generator}: {used:,} of its {outcome.saved_size:,} samples were used, at random.")

    sizes = {size for outcome in outcomes if not outcome.point for size in outcome.draw_sizes}
    if len(sizes) > 1:
        notes.append(
            f"The draws hold from {min(sizes):,} to {max(sizes):,} samples. The Fréchet distance, recall, coverage, "
            f"FLD and C_T change with that number, so set num_samples to {min(sizes)} before you compare them."
        )
    return Summary([mean for by_name in means for mean in by_name.values()], differences, notes)


def _means(outcome: Outcome) -> dict[str, Mean]:
    means = {}
    for name, measurements in grouped(outcome.measurements, lambda each: each.name).items():
        values = [each.value for each in measurements]
        means[name] = Mean(
            generator=outcome.generator,
            point=outcome.point,
            name=name,
            mean=statistics.fmean(values),
            std=statistics.stdev(values) if len(values) > 1 else 0.0,
            interval=_interval(name, values, outcome),
            draws=len(values),
            samples=min(outcome.draw_sizes),
        )
    return means


def _interval(name: str, values: list[float], outcome: Outcome) -> Interval | None:
    mean = statistics.fmean(values)
    if name.endswith(YES_OR_NO):
        return share_interval(mean, len(values))

    has_every_group = all(name in replicate for replicate in outcome.jackknifed)
    jackknifed = [replicate[name] for replicate in outcome.jackknifed] if has_every_group else []
    spread = mean_interval(values, jackknifed)

    if name in SHARES_OF_SAMPLES:
        # A spread says nothing about rare events: without any copy, every draw and every group gives exactly 0.
        whole = SHARES_OF_SAMPLES[name]
        samples = sum(outcome.draw_sizes)
        at_most = _copy_rate_at_most(values, outcome) if name == "copy_rate" else mean
        low = whole * share_interval(mean / whole, samples).low
        high = whole * share_interval(at_most / whole, samples).high
        if spread:
            low, high = min(low, spread.low), max(high, spread.high)
        return Interval(max(low, 0.0), min(high, whole))
    if spread and name in OTHER_SHARES:
        return Interval(max(spread.low, 0.0), min(spread.high, 1.0))
    return spread


def _copy_rate_at_most(rates: list[float], outcome: Outcome) -> float:
    """A draw that reads 0 may hold copies up to the detection limit, and the next draw may then show them all."""
    limit = max((each.value for each in outcome.measurements if each.name == "detection_limit"), default=0.0)
    hidden = limit if limit < 1 else 0.0  # where weak matches are not judged, no draw will show them
    return statistics.fmean(rate or hidden for rate in rates)


def _difference(mean: Mean, baseline: Mean) -> Difference:
    interval = None
    if mean.interval and baseline.interval:
        interval = difference_interval(mean.mean, mean.interval, baseline.mean, baseline.interval)
    return Difference(mean.generator, mean.point, baseline.generator, mean.name, mean.mean - baseline.mean, interval)
