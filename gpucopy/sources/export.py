"""Writes chosen images of a source to a new folder or archive."""

import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpucopy.errors import InputError
from gpucopy.sources.arrays import Array
from gpucopy.sources.names import natural_order
from gpucopy.sources.opening import given_paths, is_container_name, open_source
from gpucopy.sources.source import Container, Source
from gpucopy.storage import PathLike, check_writable

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")


class Export:
    """Checks a destination now, so that `write` can fill it after the long work that chooses the images.

    Files are copied byte for byte under their own relative names, with their captions. Arrays keep their type and
    layout. The destination is a folder, a zip or tar archive or, for one array or Parquet file, a file of that kind.
    Take the positions from `source`, since a folder that is opened again may list other files.

    Args:
        given: The images, in any form that can be read twice.
        destination: It must not exist.
        inputs: The run's other sources. The destination may lie inside neither them nor `given`.
    """

    def __init__(self, given: Any, destination: PathLike, inputs: Iterable[Any] = (), role: str = "generated") -> None:
        self.destination = Path(destination).expanduser()
        self._check_new()
        if isinstance(given, str | os.PathLike) and os.fspath(given).endswith(".safetensors"):
            raise InputError(f"{given} holds features, not the images that are to be written. Give the images.")
        self._check_place([given, *inputs])
        source = open_source(given, role)
        if not isinstance(source, Source):
            raise InputError(f"{role} can be read only once, so its images cannot be written out. Save them first.")
        self.source = source

        name = self.destination.name.lower()
        self._is_archive = name.endswith(_ARCHIVE_SUFFIXES)
        self._is_one_file = is_container_name(name) and not self._is_archive
        if self._is_one_file and Path(name).suffix != _own_suffix(source):
            raise InputError(
                f"{role} cannot be written as {self.destination.name}. Give a folder, a .zip or .tar archive or, if "
                f"{role} is one array or Parquet file, a file with the same suffix."
            )

    def _check_new(self) -> None:
        if os.path.lexists(self.destination):
            raise InputError(f"{self.destination} exists already. Give a new path, since nothing is ever overwritten.")

    def _check_place(self, inputs: list[Any]) -> None:
        folders_above = self.destination.resolve().parents
        for path in (path for given in inputs for path in given_paths(given, "an input")):
            if os.path.isdir(path) and Path(path).resolve() in folders_above:  # noqa: PTH112 (pathlib is slow)
                raise InputError(f"{self.destination} lies inside the input {path}. Give a path outside it.")
        check_writable(folders_above[0], self.destination)

    def write(self, positions: Iterable[int]) -> Path:
        """The destination appears whole or not at all."""
        chosen = sorted(set(map(int, positions)))
        if chosen and not 0 <= chosen[0] <= chosen[-1] < self.source.count:
            raise InputError(f"the positions must lie between 0 and {self.source.count - 1}")
        self.destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".draft", f".{self.destination.name}.", self.destination.parent) as scratch:
            draft = Path(scratch, "files")
            draft.mkdir()
            self.source.copy_to(draft, chosen)
            if self._is_archive:
                draft = _pack(draft, Path(scratch, self.destination.name.lower()))
            elif self._is_one_file:
                (draft,) = draft.iterdir()
            self._check_new()
            shutil.move(draft, self.destination)
        return self.destination


def _own_suffix(source: Source) -> str | None:
    if isinstance(source, Container):
        return source.path.suffix.lower()
    return ".npy" if isinstance(source, Array) else None


def _pack(folder: Path, archive: Path) -> Path:
    """In natural order, which keeps the files of a WebDataset sample together."""
    files = (path for path in folder.rglob("*") if path.is_file())
    names = sorted((file.relative_to(folder).as_posix() for file in files), key=natural_order)
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive, "w") as zipped:
            for name in names:
                zipped.write(folder / name, name)
    else:
        with tarfile.open(archive, "w" if archive.suffix == ".tar" else "w:gz") as tarred:
            for name in names:
                tarred.add(folder / name, name)
    return archive
