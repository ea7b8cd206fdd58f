"""Works out what kind of source a user gave."""

import glob
import inspect
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from gpucopy.errors import GpucopyError, InputError, brief, import_extra
from gpucopy.sources.arrays import Array, ArrayFile
from gpucopy.sources.decode import SUFFIXES
from gpucopy.sources.files import Files, Parquet, Tar, Zip, is_image_name, natural_order, walk
from gpucopy.sources.objects import Items, Loader, StoredItems, Stream
from gpucopy.sources.source import Chain, Container, Source, file_stamp

_CONTAINERS: dict[tuple[str, ...], Callable[[Path, str], Container]] = {
    (".npy", ".npz"): ArrayFile,
    (".zip",): Zip,
    (".tar", ".tar.gz", ".tgz"): Tar,
    (".parquet",): Parquet,
}


_SPLIT = re.compile(r"(?<![a-z])(train|test|val)(?:ing|id|idation)?(?![a-z])")


def is_container_name(name: str) -> bool:
    return name.lower().endswith(sum(_CONTAINERS, ())) and not Path(name).name.startswith(".")


def open_source(given: Any, role: str) -> Source | Stream:
    if isinstance(given, Source | Stream):
        return given
    if isinstance(given, str | os.PathLike):
        return _open_text(os.fspath(given), role)
    if isinstance(given, Tensor | np.ndarray):
        return Array(given, role)
    if isinstance(given, DataLoader):
        ordered = given.batch_sampler is not None and not isinstance(given.dataset, IterableDataset)
        return Loader(given, role) if ordered else Stream(given, role)
    if isinstance(given, list | tuple):
        if given and all(isinstance(part, str | os.PathLike) for part in given):
            return _open_paths([os.fspath(part) for part in given], role)
    elif hasattr(given, "__getitem__") and hasattr(given, "__len__") and not isinstance(given, IterableDataset | dict):
        return Items(given, role)
    if isinstance(given, Iterable) and not isinstance(given, dict):
        return Stream(given, role)
    raise InputError(f"{role} must be a path, tensor, array, Dataset, DataLoader or iterable, not {type(given)}")


def _open_text(text: str, role: str) -> Source:
    path = Path(text).expanduser()
    if text.startswith(("torchvision:", "hf:")):
        return _named_dataset(text, role)
    if not text or not path.exists():
        if matches := glob.glob(str(path), recursive=True) if text else []:  # noqa: PTH207
            folders = {Path(match) for match in matches if Path(match).is_dir()}
            outermost = [match for match in matches if not folders or folders.isdisjoint(Path(match).parents)]
            return _open_paths(sorted(outermost, key=natural_order), role)
        raise InputError(f"{role}: there is no file or folder {text!r}")
    if not path.is_dir():
        return Files([str(path)]) if is_image_name(path.name) else _open_container(path, path.name)
    if (path / "state.json").exists() and any(path.glob("*.arrow")):
        dataset = import_extra("datasets", "datasets").load_from_disk(str(path))
        return StoredItems(dataset, role, str(path.resolve()), _arrow_stamp(dataset))
    return _open_folder(path, role)


def _open_paths(paths: list[str], role: str) -> Source:
    if all(path.lower().endswith(SUFFIXES) for path in paths):
        return Files(paths)
    return Chain([_open_text(path, role) for path in paths])


def _open_folder(folder: Path, role: str) -> Source:
    names = sorted(walk(str(folder)), key=natural_order)
    images = [name for name in names if name.lower().endswith(SUFFIXES) and is_image_name(name)]
    shards = list(filter(is_container_name, names))
    if not images and not shards:
        raise InputError(f"{role}: the folder {folder} holds no images ({len(names)} other files)")
    if not images:
        if len({frozenset(_SPLIT.findall(name.lower())) for name in shards} - {frozenset()}) > 1:
            raise InputError(
                f"{role}: {folder} holds several splits. Name one, by its folder or a pattern such as '*train*'."
            )
        return Chain([_open_container(folder / name, name) for name in shards], folder)
    for name in shards:
        if _holds_images(folder / name):
            raise InputError(
                f"{role}: {folder} holds both image files, such as {images[0]}, and images inside {name}. "
                "Name that file, or give a pattern such as 'folder/**/*.png'."
            )
    return Files(images, folder)


def _holds_images(path: Path) -> bool:
    try:
        container = _open_container(path, path.name)
    except GpucopyError:
        return False
    return len(container.shape) > 2 if isinstance(container, ArrayFile) else container.count > 0


def _open_container(path: Path, label: str) -> Container:
    for suffixes, kind in _CONTAINERS.items():
        if path.name.lower().endswith(suffixes):
            try:
                return kind(path, label)
            except InputError:
                raise
            except (OSError, ValueError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error) as error:
                raise InputError(f"{path} could not be read: {brief(error)}") from error
    raise InputError(f"{path} is not a folder, an image, or one of {', '.join(sum(_CONTAINERS, ()))}")


def _named_dataset(text: str, role: str) -> Source:
    """`torchvision:NAME:SPLIT[:ROOT]` or `hf:NAME:SPLIT`."""
    library, name, split, root = [*text.split(":", 3), "", ""][:4]
    if not split:
        raise InputError(f"{text!r} must name a split, such as '{library}:{name}:train'")
    load = import_extra("datasets", "datasets").load_dataset if library == "hf" else _torchvision_dataset
    try:
        dataset = load(name, split=split, **({"root": root} if root else {}))
    except Exception as error:  # each data set fails in its own way
        raise InputError(f"{text} could not be loaded: {brief(error)}") from error
    if library == "hf":
        return StoredItems(dataset, role, text, _arrow_stamp(dataset))
    # Which of the files below its root a data set reads, only it knows.
    folder = Path(dataset.root).resolve()
    files = (folder / name for name in walk(str(folder)))
    return StoredItems(
        dataset, role, f"{text} in {folder}", "\n".join(file_stamp(file) for file in files if file.exists())
    )


def _arrow_stamp(dataset: Any) -> str | None:
    """None if the rows only point at image files, which can change without them."""
    is_linked = any(
        isinstance(cell, dict) and cell.get("path") and not cell.get("bytes")
        for row in dataset.data.slice(0, 1).to_pylist()
        for cell in row.values()
    )
    files = [file_stamp(file["filename"]) for file in dataset.cache_files]
    return "\n".join([dataset._fingerprint, *files]) if files and not is_linked else None


def _torchvision_dataset(name: str, split: str, root: str = "data") -> Any:
    from torchvision import datasets

    kind = getattr(datasets, name)
    accepted = inspect.signature(kind).parameters
    if "train" in accepted and split not in ("train", "test"):
        raise ValueError("its splits are train and test")
    options: dict[str, Any] = {"train": split == "train"} if "train" in accepted else {"split": split}
    return kind(root, **options, **({"download": True} if "download" in accepted else {}))
