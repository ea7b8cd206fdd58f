"""Works out what kind of source a user gave. A new kind is a `Source` and a row in one of the tables here."""

import contextlib
import functools
import itertools
import os
import re
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from gpucopy.errors import GpucopyError, InputError, brief
from gpucopy.sources import named
from gpucopy.sources.archives import Tar, Zip
from gpucopy.sources.arrays import Array, ArrayFile
from gpucopy.sources.files import Files, Manifest, read_start, walk
from gpucopy.sources.names import (
    TEXT_SUFFIXES,
    has_image_suffix,
    is_hidden,
    is_image,
    is_tool_folder,
    natural_order,
    without_hidden,
    without_masks,
)
from gpucopy.sources.objects import Items, Loader, Stream
from gpucopy.sources.parquet import Parquet
from gpucopy.sources.patterns import Matches, expand
from gpucopy.sources.source import Chain, Container, NotImagesError, Source
from gpucopy.sources.workers import Workers

# Files that hold many images, by suffix. A folder or a pattern may have many such shards.
CONTAINERS: dict[str, Callable[[Path, str], Container]] = {
    ".npy": ArrayFile,
    ".npz": ArrayFile,
    ".zip": Zip,
    ".tar": Tar,
    ".tar.gz": Tar,
    ".tgz": Tar,
    ".parquet": Parquet,
}

# Sources that are named by text, by its start. Each function takes the whole text and the role.
PREFIXES: dict[str, Callable[[str, str], Source]] = {
    "hf:": named.open_hugging_face,
    "torchvision:": named.open_torchvision,
}

_PHOTOGRAPH_BYTES = 100_000  # as in ImageNet
_MANIFEST_SUFFIXES = (".jsonl", ".csv", ".tsv")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val)(?:ing|id|idation)?(?![a-z])")


def is_container_name(name: str) -> bool:
    return name.lower().endswith(tuple(CONTAINERS)) and not is_hidden(Path(name).name)


def open_source(given: Any, role: str) -> Source | Stream:
    if isinstance(given, Source | Stream):
        return given
    if texts := as_texts(given):
        return _open_texts(texts, role)
    if isinstance(given, Tensor | np.ndarray):
        return Array(given, role)
    if isinstance(given, DataLoader):
        is_ordered = given.batch_sampler is not None and not isinstance(given.dataset, IterableDataset)
        return Loader(given, role) if is_ordered else Stream(given, role)
    if isinstance(given, dict):
        raise InputError(f"{role} is a dict with the keys {', '.join(map(str, given)):.200}. Give one of its values.")
    is_indexable = hasattr(given, "__getitem__") and hasattr(given, "__len__")
    if is_indexable and not isinstance(given, list | tuple | IterableDataset):  # a list may hold whole batches
        return Items(given, role)
    if isinstance(given, Iterable):
        return Stream(given, role)
    raise InputError(f"{role} must be a path, tensor, array, Dataset, DataLoader or iterable, not {type(given)}")


def as_texts(given: Any) -> list[str]:
    """The paths, patterns or names that were given; none if it is an object."""
    parts = given if isinstance(given, list | tuple) else [given]
    return list(map(os.fspath, parts)) if all(isinstance(part, str | os.PathLike) for part in parts) else []


def given_paths(given: Any, role: str) -> list[str]:
    """The files and folders that were given or matched, without opening any."""
    if isinstance(given, Source):
        return [str(given.path)] if given.path else given.files()
    paths = []
    for text in as_texts(given):
        if _is_image_path(text):
            paths.append(os.path.expanduser(text))  # noqa: PTH111
        elif not text.startswith(tuple(PREFIXES)):
            paths += [path for matches in expand(text, role) for path in matches.paths]
    return paths


def given_files(given: Any, role: str) -> list[str]:
    """The files that `open_source` would take images from, judged by their names alone."""
    if isinstance(given, Source):
        return given.files()
    files = []
    for path in given_paths(given, role):
        if os.path.isdir(path):  # noqa: PTH112 (pathlib is slow)
            inside = [f"{path}{os.sep}{name}" for name in walk(path)]
            files += list(filter(has_image_suffix, inside)) or inside
        else:
            files.append(path)
    return [file for file in files if not file.lower().endswith(TEXT_SUFFIXES)]


def _is_image_path(text: str) -> bool:
    """In a list, a missing image is named or skipped as a corrupt one is."""
    return has_image_suffix(text) and not any(character in text for character in "*?[{")


def _open_texts(texts: list[str], role: str) -> Source:
    parts: list[str | Path | Source] = []  # see `_open_path`
    for text in texts:
        opener = next((opener for prefix, opener in PREFIXES.items() if text.startswith(prefix)), None)
        if opener:
            parts.append(opener(text, role))
        elif len(texts) > 1 and _is_image_path(text):
            parts.append(os.path.expanduser(text))  # noqa: PTH111
        else:
            parts += [_open_path(path, role) for matches in expand(text, role) for path in _wanted_matches(matches)]

    # Consecutive loose images become one source, and consecutive containers are opened in parallel.
    sources: list[Any] = []
    for kind, group in itertools.groupby(parts, key=type):
        neighbours: list[Any] = list(group)
        if kind is str:
            sources.append(Files(neighbours))
        elif issubclass(kind, Path):
            sources += _open_containers([(path, path.name) for path in neighbours])
        else:
            sources += neighbours
    if not sources:
        raise InputError(f"{role}: {texts[0]!r} matches no images")
    return sources[0] if len(sources) == 1 else Chain(sources)


def _wanted_matches(matches: Matches) -> list[str]:
    """Of a wildcard's matches, those that a folder's listing would keep."""
    if not matches.by_wildcard:
        return matches.paths
    folders = set(filter(os.path.isdir, matches.paths))
    images, shards = _classify([path for path in matches.paths if path not in folders], Path())
    wanted = {*images, *shards, *(folder for folder in folders if not is_tool_folder(Path(folder).name))}
    return [path for path in matches.paths if path in wanted]


def _open_path(text: str, role: str) -> str | Path | Source:
    """A loose image stays text and a container a `Path`, to be opened together with their neighbours."""
    if not os.path.isdir(text) and has_image_suffix(text):  # noqa: PTH112 (pathlib is slow)
        return text
    path = Path(text)
    if path.is_dir():
        return named.open_saved_dataset(path, role) if named.is_saved_dataset(path) else _open_folder(path, role)
    if path.suffix.lower() in _MANIFEST_SUFFIXES:
        return Manifest(path)
    if not is_container_name(text) and is_image(path.name, lambda _: read_start(path)):
        return text
    return path


def _classify(names: list[str], folder: Path) -> tuple[list[str], list[str]]:
    """The images, and the shards that may hold some, among the files with these names in `folder`."""
    images, shards = [], []
    for name in names:
        if not has_image_suffix(name) and is_container_name(name):
            shards.append(name)
        elif is_image(name, lambda name: read_start(folder / name)):
            images.append(name)
    return without_masks(images), [name for name in shards if not _is_metadata(folder / name)]


def _is_metadata(path: Path) -> bool:
    """img2dataset describes 00000.tar, or the folder 00000, in 00000.parquet. Hugging Face has metadata.parquet."""
    if path.suffix != ".parquet":
        return False
    describes_shard = path.stem.isdigit() and (path.with_suffix(".tar").exists() or path.with_suffix("").is_dir())
    return describes_shard or path.stem == "metadata"


def _open_folder(folder: Path, role: str) -> Source:
    names = without_hidden(walk(str(folder), with_hidden=True), folder)
    images, shards = _classify(sorted(names, key=natural_order), folder)
    if images:
        _check_no_other_images(folder, images, shards, role)
        return Files(images, folder)
    if not shards:
        raise InputError(f"{role}: the folder {folder} holds no images ({len(names)} other files)")
    splits = {frozenset(_SPLIT.findall(name.lower())) for name in shards} - {frozenset()}
    if len(splits) > 1:
        raise InputError(
            f"{role}: {folder} holds several splits. Name one, by its folder or a pattern such as '*train*'."
        )
    return Chain(_open_containers([(folder / name, name) for name in shards]), folder)


def _check_no_other_images(folder: Path, images: list[str], shards: list[str], role: str) -> None:
    """Beside loose images, an array or an archive may hold labels, the same images again, or others."""
    for name in shards:
        try:
            holds_images = _open_container(folder / name, name).holds_images
        except NotImagesError:
            continue
        except GpucopyError as error:
            warnings.warn(f"{role}: {name} is left out, though it may hold images. {error}", stacklevel=2)
            continue
        if holds_images:
            raise InputError(
                f"{role}: {folder} holds both image files, such as {images[0]}, and images inside {name}. "
                "Name that file, or give a pattern such as 'folder/**/*.png'."
            )


def _open_containers(labelled: list[tuple[Path, str]]) -> list[Container]:
    """A tar archive has no index, and one core lists its members more slowly than a GPU embeds them."""
    tar_bytes = sum(path.stat().st_size for path, _ in labelled if path.suffix == ".tar" and path.exists())
    if len(labelled) == 1 or not tar_bytes:
        return [_open_container(path, label) for path, label in labelled]
    with contextlib.closing(Workers(file_count=tar_bytes // _PHOTOGRAPH_BYTES)) as workers:
        return list(workers.map(functools.partial(_open_container, path, label) for path, label in labelled))


def _open_container(path: Path, label: str) -> Container:
    kind = next((kind for suffix, kind in CONTAINERS.items() if path.name.lower().endswith(suffix)), None)
    if kind is None:
        raise InputError(f"{path} is not a folder, an image, or one of {', '.join([*CONTAINERS, *_MANIFEST_SUFFIXES])}")
    try:
        return kind(path, label)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error) as error:
        raise InputError(f"{path} could not be read: {brief(error)}") from error
