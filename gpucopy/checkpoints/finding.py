"""Lists a run's checkpoints in training order."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from gpucopy.errors import InputError
from gpucopy.images.files import natural_order, walk
from gpucopy.images.source import file_stamp

WEIGHT_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")
_NOT_A_MODEL = re.compile(r"(^|/)(\.|optimizer|scheduler|scaler|rng_state|training_args)[^/]*$")
SAMPLE_SUFFIXES = (".npz", ".npy", ".zip", ".tar")


class Checkpoint(NamedTuple):
    name: str
    location: str
    kind: Literal["weights", "pipeline", "unet", "samples"]
    step: int | None

    def stamp(self) -> str:
        path = Path(self.location)
        files = [path / name for name in walk(self.location)] if path.is_dir() else [path]
        return "\n".join(file_stamp(file.resolve()) if file.exists() else str(file) for file in files)


def find_checkpoints(runs: list[str], has_model: bool, out: Path) -> list[Checkpoint]:
    """With a model class, weights files; without, diffusers folders or one set of ready samples per checkpoint."""
    found = []
    for run in runs:
        within = [each for each in _find_in(run, has_model) if Path(each.location).resolve() != out.resolve()]
        found += [each._replace(name=each.location) for each in within] if len(runs) > 1 else within
        if not within:
            raise InputError(
                f"found no checkpoints in {run}. Weights ({', '.join(WEIGHT_SUFFIXES)}) need the model's class as "
                "--model; ready samples need a folder or archive for each checkpoint. One set needs gpucopy evaluate."
            )
    # One without a number, such as last.pt or a finished pipeline, comes at the end.
    return sorted(found, key=lambda each: (each.step is None, each.step or 0, natural_order(each.name)))


def _find_in(run: str, has_model: bool) -> list[Checkpoint]:
    path = Path(run).expanduser()
    if not path.exists():
        if not has_model and re.fullmatch(r"[\w.-]+/[\w.-]+", run) and not path.parent.exists():
            return [Checkpoint(run, run, "pipeline", None)]  # on the Hugging Face hub
        raise InputError(f"there is no file or folder {run!r}")
    root = path if path.is_dir() else path.parent
    names = [name for name in walk(str(path)) if not _NOT_A_MODEL.search(name)] if path.is_dir() else [path.name]
    weights = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    if has_model:
        return [Checkpoint(name, str(root / name), "weights", _saved_step(root, name)) for name in weights]
    return _diffusers_folders(path) or ([] if weights else _sample_sets(path))


def _diffusers_folders(path: Path) -> list[Checkpoint]:
    found = (
        [Checkpoint(path.resolve().name, str(path), "pipeline", None)] if (path / "model_index.json").exists() else []
    )
    for folder in path.glob("*/") if found or not (path / "unet").is_dir() else [path]:
        if (folder / "model_index.json").exists() or (folder / "unet").is_dir():
            kind: Literal["pipeline", "unet"] = "pipeline" if (folder / "model_index.json").exists() else "unet"
            found.append(Checkpoint(folder.name, str(folder), kind, _named_step(folder.name)))
    return found


def _sample_sets(path: Path) -> list[Checkpoint]:
    entries = [entry for entry in path.glob("[!.]*") if entry.is_dir() or entry.suffix in SAMPLE_SUFFIXES]
    return [Checkpoint(entry.name, str(entry), "samples", _named_step(entry.name)) for entry in entries]


def _named_step(name: str) -> int | None:
    number = r"(\d+)([kM](?![a-z]))?"
    for pattern in rf"(?:step|iter\w*?)[=_-]?{number}", rf"epoch[=_-]?{number}", rf"{number}\D*$":
        if match := re.search(pattern, name):
            return int(match[1]) * {"k": 1000, "M": 1_000_000}.get(match[2], 1)
    return None


def _saved_step(root: Path, name: str) -> int | None:
    try:
        return int(torch.load(root / name, "cpu", weights_only=True, mmap=True)["global_step"])
    except Exception:  # not Lightning's, or broken, which loading it will report
        return _named_step(name)
