"""Runs every generator against every metric, over several draws of its samples."""

import collections
import inspect
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from gpucopy.bench.data import Data, as_source, is_built_in
from gpucopy.bench.generators import BUILT_IN, Draw
from gpucopy.bench.metrics import METRICS, NEED_HELDOUT, Trial
from gpucopy.bench.options import DEFAULT_NUM_SAMPLES, Study
from gpucopy.bench.resampling import disjoint_draws, jackknife_sets
from gpucopy.bench.results import Results
from gpucopy.bench.summary import Measurement, Outcome
from gpucopy.embedding.opening import open_role
from gpucopy.errors import InputError, import_named
from gpucopy.settings import Settings, check_choice, check_whole

# The last part of a random generator's seed, which keeps these uses apart.
DRAWING, RESAMPLING = 1, 2


@dataclass(frozen=True)
class Case:
    """One generator at one point of its sweep. It has either a `function` that draws samples, or saved `samples`."""

    name: str
    point: dict[str, Any]
    count: int | None  # samples in a draw; None for all of a saved set
    function: Callable[..., Any] | None = None
    arguments: dict[str, Any] | None = None
    samples: Any = None


def run_study(study: Study, backbone: str, settings: Settings, out: Path) -> Results:
    """Check the study, measure it, and write its files to `out`."""
    cases = _checked_cases(study, settings)
    data = Data(study.train, study.heldout, study.train_size, study.heldout_size, backbone, settings, study.unseen_size)
    data.reference.prepare()
    data.reference.hide_progress()
    outcomes: list[Outcome] = []
    try:
        for case in tqdm(cases, study.title, unit=" generators", disable=None if settings.progress else True):
            outcomes.append(Outcome(case.name, case.point))
            measure_case(case, data, study, outcomes[-1])
    except BaseException:
        # A late failure must lose neither the draws before it nor an earlier, whole result.
        if measured := [outcome for outcome in outcomes if outcome.measurements]:
            Results(measured, study, data.reference.train).save(out / "unfinished")
        raise
    results = Results(outcomes, study, data.reference.train)
    results.save(out)
    return results


def measure_case(case: Case, data: Data, study: Study, outcome: Outcome) -> None:
    """Fill in `outcome` draw by draw, so that it is of use even if a later draw fails."""
    if case.function:
        for seed in range(study.seeds):
            rng = np.random.default_rng([data.settings.seed, seed, DRAWING])
            drawn = case.function(data, case.count, rng, **case.arguments or {})
            draw = drawn if isinstance(drawn, Draw) else Draw(drawn)
            _record(Trial(data, draw, data.reference.embed(as_source(draw.samples)), seed), study.metrics, outcome)
        return

    # A saved set gives few independent draws, often only one, so the jackknife supplies the spread.
    saved = data.reference.embed(case.samples)
    outcome.saved_size = len(saved)
    rng = np.random.default_rng([data.settings.seed, 0, RESAMPLING])
    draws = disjoint_draws(saved, case.count, study.seeds, rng)
    for seed, samples in enumerate(draws):
        _record(Trial(data, Draw(samples), samples, seed), study.metrics, outcome)
    outcome.jackknifed = [
        _values(Trial(data, Draw(samples), samples, seed=0), study.metrics) for samples in jackknife_sets(draws[0], rng)
    ]


def _values(trial: Trial, metrics: list[str]) -> dict[str, float]:
    """A metric gives NaN for a value that the data do not allow, and that value is left out."""
    values = {name: value for metric in metrics for name, value in METRICS[metric](trial).items()}
    return {name: value for name, value in values.items() if math.isfinite(value)}


def _record(trial: Trial, metrics: list[str], outcome: Outcome) -> None:
    outcome.draw_sizes.append(len(trial.samples))
    for metric in metrics:
        start = time.perf_counter()
        values = _values(trial, [metric])
        seconds = time.perf_counter() - start
        for name, value in values.items():
            measurement = Measurement(outcome.generator, outcome.point, trial.seed, metric, name, value, seconds)
            outcome.measurements.append(measurement)


def _checked_cases(study: Study, settings: Settings) -> list[Case]:
    """Everything that can be checked before an image is embedded."""
    check_whole("seeds", study.seeds)
    if study.num_samples is not None:
        check_whole("num_samples", study.num_samples)
    for metric in study.metrics:
        check_choice("a metric", metric, tuple(METRICS))
        if metric in NEED_HELDOUT and study.heldout is None and not is_built_in(study.train):
            raise InputError(f"the metric {metric} needs heldout data. Give heldout, or choose other metrics.")
    cases = [case for entry in study.generators for case in _cases(entry, study, settings)]
    for (name, _), count in collections.Counter((case.name, str(case.point)) for case in cases).items():
        if count > 1:
            raise InputError(f"{count} generators are called {name!r}, and could not be told apart. Give each a name.")
    return cases


def _cases(entry: dict[str, Any], study: Study, settings: Settings) -> Iterator[Case]:
    """One case for each point of an entry's sweep."""
    for key in entry:
        check_choice("a generator's key", key, ("name", "samples", "kind", "args", "sweep"))
    if ("samples" in entry) == ("kind" in entry):
        raise InputError(f"a generator needs either samples or a kind: {entry}")
    is_saved = "samples" in entry
    name = str(entry.get("name", entry["samples" if is_saved else "kind"]))
    if is_saved:
        open_role(entry["samples"], "generated", settings)

    sweep = entry.get("sweep", {})
    for values in itertools.product(*sweep.values()):
        point = dict(zip(sweep, values, strict=True))
        arguments = entry.get("args", {}) | point
        count = arguments.pop("num_samples", study.num_samples)
        if count is not None:
            check_whole(f"num_samples of the generator {name}", count)
        if is_saved:
            if arguments:
                raise InputError(f"the generator {name} is a saved set, whose only argument is num_samples")
            yield Case(name, point, count, samples=entry["samples"])
            continue
        function = _generator_function(entry["kind"])
        try:
            inspect.signature(function).bind("data", "count", "rng", **arguments)
        except TypeError as error:
            raise InputError(f"the generator {name}: {error}") from error
        yield Case(name, point, count or DEFAULT_NUM_SAMPLES, function, arguments)


def _generator_function(kind: str) -> Callable[..., Any]:
    if "." in kind:
        return import_named(kind, "the generator")
    check_choice("a generator's kind, if not an import path,", kind, tuple(BUILT_IN))
    return BUILT_IN[kind]
