"""Lists a run's checkpoints in training order."""

import collections
import json
import re
from pathlib import Path
from typing import Literal, NamedTuple

from gpucopy.checkpoints import files, layout
from gpucopy.checkpoints.names import guess_steps, is_averaged, labelled_step, numbers_in, without_averaged
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.errors import InputError
from gpucopy.sources.files import walk
from gpucopy.sources.names import natural_order
from gpucopy.sources.opening import is_container_name
from gpucopy.sources.source import file_stamp

_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


class Checkpoint(NamedTuple):
    name: str
    location: str
    kind: Literal["model", "diffusers", "samples"]  # "model" is for the user's own class
    step: int | None


def stamp(location: str) -> str:
    """Text that changes whenever a checkpoint's or a pipeline's files do."""
    path = Path(location).expanduser()
    names = list(walk(str(path))) if path.is_dir() else [""]
    if layout.is_pipeline(path):  # its folder may also hold the run's checkpoints, logs and reports
        parts = {layout.PIPELINE_INDEX, *json.loads((path / layout.PIPELINE_INDEX).read_bytes())}
        names = [name for name in names if name.split("/")[0].removesuffix("_ema") in parts]
    paths = (path / name for name in names)
    return "\n".join(file_stamp(file.resolve()) if file.exists() else str(file) for file in paths)


def find_checkpoints(runs: list[str], options: ModelOptions, out: Path) -> list[Checkpoint]:
    """With a model class, files of weights; without one, diffusers' checkpoints or a set of saved samples for each."""
    if options.pipeline:
        _check_pipeline(options.pipeline)
    if len(runs) > 1:  # a shell's pattern may have caught the optimiser's files too
        runs = [run for run in runs if not files.is_training_state(Path(run).name)] or runs
    found = []
    for run in runs:
        within = [each for each in _find_in(run, options) if Path(each.location).resolve() != out.resolve()]
        if not within:
            raise InputError(
                f"found no checkpoints in {run}. Files of weights need the model's class as --model, or, if they are "
                "LoRA adapters, their base as --pipeline. Saved samples need a folder or archive for each checkpoint. "
                "For one set of samples, use gpucopy evaluate."
            )
        found += [each._replace(name=each.location) for each in within] if len(runs) > 1 else within
    found = _with_guessed_steps(_one_file_per_step(found, options.ema), runs)
    # One without a step, such as last.pt or a finished pipeline, comes at the end.
    return sorted(found, key=lambda each: (each.step is None, each.step or 0, natural_order(each.name)))


def _check_pipeline(location: str) -> None:
    path = Path(location).expanduser()
    if path.is_file():
        raise InputError(
            f"--pipeline must be in diffusers' format. Convert {location} once with its pipeline's class, as in "
            "StableDiffusionXLPipeline.from_single_file(file).save_pretrained(folder)."
        )
    if not layout.is_pipeline(path) and (path.exists() or not _HUB_NAME.fullmatch(location)):
        raise InputError(
            f"--pipeline {location} is neither a folder with {layout.PIPELINE_INDEX} nor a name on the hub"
        )


def _find_in(run: str, options: ModelOptions) -> list[Checkpoint]:
    path = Path(run).expanduser()
    if not path.exists():
        if not options.model and _HUB_NAME.fullmatch(run) and not path.parent.exists():
            return [Checkpoint(run, run, "diffusers", None)]
        raise InputError(f"there is no file or folder {run!r}")
    paths = [path / name for name in walk(str(path))] if path.is_dir() else [path]
    weights = _weights_among(paths)
    if options.model:
        return _model_checkpoints(weights, path, options.allow_pickle)
    if weights or layout.is_pipeline(path):
        return _diffusers_checkpoints(path, has_base=bool(options.pipeline))
    return _sample_sets(path)


def _weights_among(paths: list[Path]) -> list[Path]:
    """The files of weights. Shards are replaced by their folder, unless that has been consolidated."""
    weights = []
    shards: dict[Path, list[str]] = collections.defaultdict(list)
    for path in paths:
        if path.name.endswith((files.FSDP_SHARD, files.DEEPSPEED_SHARD)):
            shards[path.parent].append(path.name)
        elif files.is_weights_file(path.name):
            weights.append(path)

    for folder, names in shards.items():
        if files.is_training_state(folder.name) or Path(f"{folder}{files.CONSOLIDATED}").exists():
            continue
        is_whole = names == ["mp_rank_00_model_states.pt"]  # DeepSpeed splits the model only at stage 3
        weights.append(folder / names[0] if is_whole else folder)
    lightning_metadata = {folder / "meta.pt" for folder in shards}
    return [path for path in weights if path not in lightning_metadata]


def _model_checkpoints(weights: list[Path], run: Path, allow_pickle: bool) -> list[Checkpoint]:
    found = []
    for path in weights:
        saved = files.peek(path, allow_pickle)
        if "param_groups" in saved:  # an optimiser's state, under a name that did not say so
            continue
        name = path.name if path == run or not path.is_relative_to(run) else path.relative_to(run).as_posix()
        saved_step = saved.get("global_step")
        step = saved_step if isinstance(saved_step, int) else labelled_step(name)
        found.append(Checkpoint(name, str(path), "model", step))
    return found


def _diffusers_checkpoints(run: Path, has_base: bool) -> list[Checkpoint]:
    if run.is_file():
        paths = [run] if has_base else []
    else:
        paths = [folder for folder in run.glob("[!.]*/") if layout.is_checkpoint_folder(folder)]
        if layout.is_checkpoint_folder(run):
            paths.append(run)
        if paths or has_base:
            paths += layout.loose_files(run)
    names = [path.resolve().name if path == run else path.name for path in paths]
    return [
        Checkpoint(name, str(path), "diffusers", labelled_step(name)) for name, path in zip(names, paths, strict=True)
    ]


def _sample_sets(run: Path) -> list[Checkpoint]:
    entries = run.glob("[!.]*") if run.is_dir() else [run]
    sets = [entry for entry in entries if entry.is_dir() or is_container_name(entry.name)]
    return [Checkpoint(entry.name, str(entry), "samples", labelled_step(entry.name)) for entry in sets]


def _one_file_per_step(found: list[Checkpoint], ema: bool) -> list[Checkpoint]:
    """Some trainers write two files for each step, such as ema_0.9999_100.pt and model100.pt. Keep the wanted kind."""
    is_wanted = {each: each.kind == "samples" or is_averaged(Path(each.location).name) == ema for each in found}
    wanted_keys = {_step_key(each) for each in found if is_wanted[each]}
    return [each for each in found if is_wanted[each] or _step_key(each) not in wanted_keys]


def _step_key(checkpoint: Checkpoint) -> tuple[object, ...]:
    """Equal for two files of one step: in one folder, and named alike apart from the words "ema" and "model"."""
    path = Path(checkpoint.location)
    words = [word for word in without_averaged(path.name) if word.isalpha() and word != "model"]
    return (path.parent, *words, *numbers_in(path.name))


def _with_guessed_steps(found: list[Checkpoint], runs: list[str]) -> list[Checkpoint]:
    # A number in the name of a pipeline that was itself given, such as ddpm-cifar10-32, is not a step.
    given = {str(Path(run).expanduser()) for run in runs}
    given_folders = {location for location in given if not Path(location).is_file()}
    finished = {each for each in found if each.kind == "diffusers" and each.location in given_folders}
    unlabelled = [each for each in found if each.step is None and each not in finished]
    steps = dict(zip(unlabelled, guess_steps([each.name for each in unlabelled]), strict=True))
    return [each._replace(step=steps.get(each, each.step)) for each in found]
