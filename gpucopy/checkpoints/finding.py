"""Lists a run's checkpoints in training order."""

import itertools
import re
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from gpucopy.checkpoints.options import ModelOptions
from gpucopy.errors import InputError
from gpucopy.sources.files import natural_order, walk
from gpucopy.sources.opening import is_container_name
from gpucopy.sources.source import file_stamp

WEIGHT_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")
_NOT_A_MODEL = re.compile(r"(^|/)(\.|optimizer|scheduler|scaler|rng_state|training_args)[^/]*$")
_NUMBER = r"(\d+)([kM](?![a-z]))?"
_NO_STEP = re.compile(r"(?:fp|bf|float)(?:16|32)|\d+x\d+|\d+\.\d+|-v\d+")  # types, sizes, scores and versions


class Checkpoint(NamedTuple):
    name: str
    location: str
    kind: Literal["weights", "pipeline", "unet", "samples"]
    step: int | None

    def stamp(self) -> str:
        path = Path(self.location)
        files = [path / name for name in walk(self.location)] if path.is_dir() else [path]
        return "\n".join(file_stamp(file.resolve()) if file.exists() else str(file) for file in files)


def find_checkpoints(runs: list[str], options: ModelOptions, out: Path) -> list[Checkpoint]:
    """With a model class, weights files; without, diffusers folders or one set of ready samples per checkpoint."""
    found = []
    for run in runs:
        within = [each for each in _find_in(run, options) if Path(each.location).resolve() != out.resolve()]
        found += [each._replace(name=each.location) for each in within] if len(runs) > 1 else within
        if not within:
            raise InputError(
                f"found no checkpoints in {run}. Weights ({', '.join(WEIGHT_SUFFIXES)}) need the model's class as "
                "--model; ready samples need a folder or archive for each checkpoint. One set needs gpucopy evaluate."
            )
    # A number in the name of a pipeline that was itself given, such as ddpm-cifar10-32, is not a step.
    finished = {str(Path(run).expanduser()) for run in runs}
    unlabelled = [
        each for each in found if each.step is None and (each.kind != "pipeline" or each.location not in finished)
    ]
    steps = dict(zip(unlabelled, _counting_numbers([each.name for each in unlabelled]), strict=True))
    found = [each._replace(step=steps.get(each, each.step)) for each in found]
    # One without a number, such as last.pt or a finished pipeline, comes at the end.
    return sorted(found, key=lambda each: (each.step is None, each.step or 0, natural_order(each.name)))


def _find_in(run: str, options: ModelOptions) -> list[Checkpoint]:
    path = Path(run).expanduser()
    if not path.exists():
        if not options.model and re.fullmatch(r"[\w.-]+/[\w.-]+", run) and not path.parent.exists():
            return [Checkpoint(run, run, "pipeline", None)]  # on the Hugging Face hub
        raise InputError(f"there is no file or folder {run!r}")
    root = path if path.is_dir() else path.parent
    names = [name for name in walk(str(path)) if not _NOT_A_MODEL.search(name)] if path.is_dir() else [path.name]
    weights = [name for name in names if name.lower().endswith(WEIGHT_SUFFIXES)]
    if options.model:
        return [Checkpoint(name, str(root / name), "weights", _saved_step(root, name, options)) for name in weights]
    return _diffusers_folders(path) or ([] if weights else _sample_sets(path))


def _diffusers_folders(path: Path) -> list[Checkpoint]:
    found = (
        [Checkpoint(path.resolve().name, str(path), "pipeline", None)] if (path / "model_index.json").exists() else []
    )
    for folder in path.glob("*/") if found or not (path / "unet").is_dir() else [path]:
        if (folder / "model_index.json").exists() or (folder / "unet").is_dir():
            kind: Literal["pipeline", "unet"] = "pipeline" if (folder / "model_index.json").exists() else "unet"
            found.append(Checkpoint(folder.name, str(folder), kind, _labelled_step(folder.name)))
    return found


def _sample_sets(path: Path) -> list[Checkpoint]:
    entries = path.glob("[!.]*") if path.is_dir() else [path]
    sets = [entry for entry in entries if entry.is_dir() or is_container_name(entry.name)]
    return [Checkpoint(entry.name, str(entry), "samples", _labelled_step(entry.name)) for entry in sets]


def _value(match: re.Match[str]) -> int:
    return int(match[1]) * {"k": 1000, "M": 1_000_000}.get(match[2], 1)


def _labelled_step(name: str) -> int | None:
    matches = (re.search(rf"(?:{label})[=_-]?{_NUMBER}", name) for label in (r"step|iter\w*?", "epoch"))
    return next(map(_value, filter(None, matches)), None)


def _counting_numbers(names: list[str]) -> list[int | None]:
    """In each name, the first number that is not the same in them all; in a lone name, the largest."""
    numbers = [[_value(match) for match in re.finditer(_NUMBER, _NO_STEP.sub("", name))] for name in names]
    columns = itertools.zip_longest(*filter(None, numbers))
    at = next((place for place, column in enumerate(columns) if len(set(column)) > 1), None)
    return [max(each, default=None) if at is None else next(iter(each[at:]), None) for each in numbers]


def _saved_step(root: Path, name: str, options: ModelOptions) -> int | None:
    try:
        return int(torch.load(root / name, "cpu", weights_only=not options.allow_pickle, mmap=True)["global_step"])
    except Exception:  # not Lightning's, or broken, which loading it will report
        return _labelled_step(name)
