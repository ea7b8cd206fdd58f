"""What each command does. They hold no logic of their own beyond printing and the exit status."""

import dataclasses
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import gpucopy
from gpucopy import team
from gpucopy.bench.options import Study
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.errors import GpucopyError, InputError, brief, import_named
from gpucopy.evaluation.summary import percent
from gpucopy.hardware import pick_device
from gpucopy.images import cache as feature_cache
from gpucopy.images.pipeline import embed_set
from gpucopy.settings import Settings, check_whole
from gpucopy.stats.ct import MIN_SAMPLES

Options = dict[str, Any]
Group = TypeVar("Group")


def _take(kind: type[Group], options: Options) -> Group:
    return kind(**{field.name: options[field.name] for field in dataclasses.fields(kind)})  # type: ignore[arg-type]


def _say(text: object) -> None:
    if team.rank() == 0:
        print(text, flush=True)


def _writable(folder: str) -> Path:
    """Find out now, not after the embedding."""
    existing = next(path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"the results cannot be written to {folder}: {existing} is not a writable folder")
    return Path(folder)


def _release_check(rate: float, detection_limit: float, limit: float | None) -> int:
    if limit and not rate and detection_limit > limit:
        _say(f"Note: these sample sizes cannot show a rate below {percent(detection_limit)}.")
    if limit is None or rate <= limit:
        return 0
    _say(f"The copy rate, {percent(rate)}, is above the limit of {percent(limit)}.")
    return 1


def _evaluate(generated: Any, train: Any, heldout: Any, options: Options) -> gpucopy.Report:
    out, settings = _writable(options["out"]), vars(_take(Settings, options))
    report = gpucopy.evaluate(generated, train=train, heldout=heldout, backbone=options["backbone"], **settings)
    try:
        _say(report)
    finally:  # a closed pipe, as after `| head`, must not lose the report
        if team.rank() == 0:
            report.save(out)
    _say(f"Open {out / 'report.html'} to see the closest pairs.")
    return report


def evaluate(options: Options) -> int:
    report = _evaluate(options["generated"], options["train"], options["heldout"], options)
    return _release_check(report.copy_rate, report.detection_limit, options["fail_above"])


def demo(options: Options) -> int:
    import numpy as np

    from gpucopy.bench.planting import plant
    from gpucopy.bench.tiles import photo_tiles

    generated, heldout, train = np.split(photo_tiles(56)[:500], [125, 250])
    rng = np.random.default_rng(0)
    planted = plant(generated, train, 0.2, "noise 8, mirrored, jpeg 60, blur 0.8", rng)
    _say("A pretend generator made 125 samples. 20% are training images: noisy, mirrored, compressed or blurred.")
    _evaluate(planted.images, train, heldout, options)
    return 0


def checkpoints(options: Options) -> int:
    from gpucopy.checkpoints.finding import find_checkpoints
    from gpucopy.checkpoints.sweep import run_sweep

    out, model, settings = _writable(options["out"]), _take(ModelOptions, options), _take(Settings, options)
    check_whole("num_samples", model.num_samples, MIN_SAMPLES)
    if model.model:
        import_named(model.model, "model")
    found = find_checkpoints(options["run"], model, out)
    roles = {role: options[role] for role in ("train", "heldout")}
    rows = run_sweep(
        found, gpucopy.Reference(**roles, backbone=options["backbone"], **vars(settings)), model, out, _say
    )
    _say(f"Open {out / 'index.html'} to see the curves.")
    if failed := [row["checkpoint"] for row in rows if row["error"]]:
        raise InputError(f"{len(failed)} of {len(rows)} checkpoints could not be evaluated, first {failed[0]}")
    rate, detection_limit = (max(row[name] for row in rows) for name in ("copy_rate", "detection_limit"))
    return _release_check(rate, detection_limit, options["fail_above"])


def benchmark(options: Options) -> int:
    from gpucopy.bench.harness import run_study

    if options["quick"]:
        if unknown := options["when_quick"].keys() - options.keys():
            raise InputError(f"when_quick sets {unknown.pop()!r}, which is not an option")
        options = options | options["when_quick"]
    out = _writable(options["out"])
    run_study(_take(Study, options), options["backbone"], _take(Settings, options), out)
    _say(f"Open {out / 'index.html'} to see the plots.")
    return 0


def embed(options: Options) -> int:
    if options["out"] and not options["out"].endswith(".safetensors"):
        raise InputError(f"--out must end in .safetensors, not {options['out']!r}")
    if options["out"]:
        _writable(str(Path(options["out"]).parent))
    embedded = embed_set(options["images"], options["backbone"], _take(Settings, options))
    if options["out"] and team.rank() == 0:
        embedded.save(options["out"])
    _say(
        f"Embedded {len(embedded):,} images"
        + (f", and skipped {len(embedded.skipped):,}." if embedded.skipped else ".")
    )
    return 0


def cache(options: Options) -> int:
    entries = feature_cache.entries()
    for entry in entries:
        _say(f"{entry.size / 1e6:10,.1f} MB  {entry.backbone:<14} {entry.source}")
        if options["clear"]:
            shutil.rmtree(entry.folder)
    total = sum(entry.size for entry in entries) / 1e6
    _say(f"{total:10,.1f} MB  {'cleared from' if options['clear'] else 'in'} {feature_cache.cache_folder()}")
    return 0


@contextmanager
def _torchrun(options: Options) -> Iterator[None]:
    """Join the job that torchrun started, if it did."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if on_gpu := pick_device(options.get("device")).type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # A rank whose share was cached waits for one whose share was not.
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(hours=24))
    try:
        with team.together():
            yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):  # gloo raises the plain type
            raise GpucopyError(f"another process of this job has stopped: {brief(error)}") from error
        raise
    finally:
        if not (on_gpu and sys.exception()):  # NCCL would wait for the others, while gloo's threads abort the exit
            dist.destroy_process_group()


def run(command: str, options: Options) -> int:
    shared = {each.__name__: each for each in (evaluate, demo, checkpoints, embed)}
    if command not in shared:
        return {"benchmark": benchmark, "cache": cache}[command](options)
    with _torchrun(options):
        return shared[command](options)
