"""Runs every generator against every metric, over several seeds."""

import collections
import functools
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

from gpucopy.bench.data import Data, as_source
from gpucopy.bench.generators import BUILT_IN, Draw
from gpucopy.bench.metrics import METRICS, Trial
from gpucopy.bench.options import Study
from gpucopy.bench.results import Measurement, save
from gpucopy.embedding.opening import open_role
from gpucopy.errors import InputError, import_named
from gpucopy.settings import Settings, check_choice, check_whole


@dataclass(frozen=True)
class Case:
    """One generator at one point of its sweep."""

    name: str
    point: dict[str, Any]
    draw: Callable[[Data, np.random.Generator], Any]
    seeds: int


def _cases(entry: dict[str, Any], study: Study, settings: Settings) -> Iterator[Case]:
    for key in entry:
        check_choice("a generator's key", key, ("name", "samples", "kind", "args", "sweep"))
    if ("samples" in entry) == ("kind" in entry):
        raise InputError(f"a generator needs either samples or a kind: {entry}")
    name = str(entry.get("name", entry.get("kind", entry.get("samples"))))
    if "samples" in entry:
        open_role(entry["samples"], "generated", settings)
        yield Case(name, {}, lambda *_: entry["samples"], seeds=1)  # they are the same for every seed
        return
    if "." not in entry["kind"]:
        check_choice("a generator's kind, if not an import path,", entry["kind"], tuple(BUILT_IN))
    function, sweep = (
        BUILT_IN.get(entry["kind"]) or import_named(entry["kind"], "the generator"),
        entry.get("sweep", {}),
    )
    for values in itertools.product(*sweep.values()):
        point = dict(zip(sweep, values, strict=True))
        arguments = entry.get("args", {}) | point
        count = arguments.pop("num_samples", study.num_samples)
        try:
            inspect.signature(function).bind(None, count, None, **arguments)
        except TypeError as error:
            raise InputError(f"the generator {name}: {error}") from error
        yield Case(name, point, functools.partial(_call, function, count, arguments), study.seeds)


def _call(function: Callable[..., Any], count: int, arguments: Any, data: Data, rng: np.random.Generator) -> Any:
    return function(data, count, rng, **arguments)


def run_study(study: Study, backbone: str, settings: Settings, out: Path) -> list[Measurement]:
    check_whole("seeds", study.seeds)
    for metric in study.metrics:
        check_choice("a metric", metric, tuple(METRICS))
    cases = [case for entry in study.generators for case in _cases(entry, study, settings)]
    for (name, _), count in collections.Counter((case.name, str(case.point)) for case in cases).items():
        if count > 1:
            raise InputError(f"{count} generators are called {name!r}, and would be averaged. Give each a name.")
    data = Data(study.train, study.heldout, study.train_size, study.heldout_size, backbone, settings, study.unseen_size)
    data.reference.prepare()
    data.reference.quieten()
    rows: list[Measurement] = []
    draws = [(case, seed) for case in cases for seed in range(case.seeds)]
    try:
        for case, seed in tqdm(draws, study.title, unit=" draws", disable=None if settings.progress else True):
            rows += _measure(case, seed, data, study.metrics)
    except BaseException:
        if rows:  # a late failure must lose neither the draws before it nor an earlier, whole result
            save(rows, study, data.reference.train.made_by, out / "unfinished")
        raise
    save(rows, study, data.reference.train.made_by, out)
    return rows


def _measure(case: Case, seed: int, data: Data, metrics: list[str]) -> Iterator[Measurement]:
    drawn = case.draw(data, np.random.default_rng([data.settings.seed, seed, 1]))
    draw = drawn if isinstance(drawn, Draw) else Draw(drawn)
    trial = Trial(data, draw, data.reference.embed(as_source(draw.samples)), seed)
    for metric in metrics:
        start = time.perf_counter()
        values = METRICS[metric](trial)
        seconds = time.perf_counter() - start
        for name, value in values.items():
            if math.isfinite(value):
                yield Measurement(case.name, case.point, seed, metric, name, value, seconds)
