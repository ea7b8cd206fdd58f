"""Sources whose images are encoded files: loose, or inside zip, tar or Parquet shards."""

import bisect
import functools
import itertools
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpucopy.errors import InputError, brief, import_extra
from gpucopy.sources.decode import MAX_FILE_BYTES, SUFFIXES, Corrupt, Raw
from gpucopy.sources.objects import IMAGE_KEYS
from gpucopy.sources.source import Container, Source, file_stamp

_DIGITS = re.compile(r"[0-9]+")
_TOO_LARGE = Corrupt(f"it is larger than {MAX_FILE_BYTES:,} bytes")


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts 2.png before 10.png."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name), name


def _is_litter(part: str) -> bool:
    """Folders such as .ipynb_checkpoints hold second copies of their neighbours."""
    return (part.startswith(".") and part not in (".", "..")) or part == "__MACOSX"


def is_image_name(name: str) -> bool:
    *folders, file = name.split("/")
    return file.lower().endswith(SUFFIXES) and not file.startswith("._") and not any(map(_is_litter, folders))


def walk(folder: str, prefix: str = "", seen: set[str] | None = None) -> Iterator[str]:
    """The relative names of all files below a folder. Links are followed, to each folder once."""
    seen = set() if seen is None else seen
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: (entry.is_symlink(), entry.name))
    for entry in entries:
        if not entry.is_dir():
            yield prefix + entry.name
        elif not _is_litter(entry.name):
            yield from walk(entry.path, f"{prefix}{entry.name}/", seen)


class Files(Source):
    def __init__(self, names: list[str], folder: Path | None = None) -> None:
        self.names, self.count, self.path = names, len(names), folder
        self._root = str((folder or Path()).resolve())

    def _paths(self, span: range) -> list[str]:
        return [os.path.join(self._root, self.names[index]) for index in span]  # noqa: PTH118

    def fetch(self, span: range) -> list[Raw]:
        return list(self._paths(span))

    def name(self, index: int) -> str:
        return self.names[index]

    def origin(self) -> str:
        return self._root if self.path else f"{self._paths(range(1))[0]} and {self.count - 1} more"

    def stamp(self, span: range) -> str | None:
        try:
            return "\n".join(map(file_stamp, self._paths(span)))
        except OSError:  # a broken link, which decoding will name
            return None


class Zip(Container):
    def __init__(self, path: Path, label: str) -> None:
        super().__init__(path, label)
        members = [member for member in self._archive.infolist() if is_image_name(member.filename)]
        self.members = sorted(members, key=lambda member: natural_order(member.filename))
        self.count = len(members)
        self.close()

    @functools.cached_property
    def _archive(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self.path)

    def _read(self, member: zipfile.ZipInfo) -> Raw:
        try:
            return self._archive.read(member) if member.file_size <= MAX_FILE_BYTES else _TOO_LARGE
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # RuntimeError: a password
            return Corrupt(brief(error))

    def fetch(self, span: range) -> list[Raw]:
        return [self._read(self.members[index]) for index in span]

    def name(self, index: int) -> str:
        return f"{self.label}/{self.members[index].filename}"


class Tar(Container):
    """Members come in the archive's own order, which is the only cheap one once it is compressed."""

    def __init__(self, path: Path, label: str) -> None:
        super().__init__(path, label)
        self.members = [member for member in self._archive if not member.isdir() and is_image_name(member.name)]
        self.count = len(self.members)
        # tarfile takes a cut between two members for the end, which would lose the rest silently.
        self._archive.fileobj.seek(self._archive.offset)
        if self._archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise InputError(f"{path} is cut short or damaged after {self.count} images")
        self.close()

    @functools.cached_property
    def _archive(self) -> Any:
        return tarfile.open(self.path)

    def _read(self, member: tarfile.TarInfo) -> Raw:
        try:
            return self._archive.extractfile(member).read() if member.size <= MAX_FILE_BYTES else _TOO_LARGE
        except KeyError:
            return Corrupt("it links to a file outside the archive")

    def fetch(self, span: range) -> list[Raw]:
        return [self._read(self.members[index]) for index in span]

    def name(self, index: int) -> str:
        return f"{self.label}/{self.members[index].name}"


class Parquet(Container):
    """A Hugging Face image column (bytes and path), or a column of plain bytes."""

    def __init__(self, path: Path, label: str) -> None:
        super().__init__(path, label)
        schema, metadata = self._archive.schema_arrow, self._archive.metadata
        columns = [field.name for field in schema if re.match(r"(large_)?binary|struct<.*bytes: ", str(field.type))]
        named = [column for column in columns if column in IMAGE_KEYS] or columns
        if len(named) != 1:
            raise InputError(f"{path} must have one image column; its columns are {', '.join(schema.names)}")
        self.column, self.count = named[0], metadata.num_rows
        sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        self.starts = [0, *itertools.accumulate(sizes)]
        self.close()

    @functools.cached_property
    def _archive(self) -> Any:
        return import_extra("pyarrow.parquet", "parquet").ParquetFile(self.path)

    def close(self) -> None:
        super().close()
        self._group: tuple[int, Any] = (-1, None)

    def _read(self, index: int) -> Raw:
        group = bisect.bisect_right(self.starts, index) - 1
        if group != self._group[0]:
            self._group = group, self._archive.read_row_group(group, [self.column])[0]
        cell = self._group[1][index - self.starts[group]].as_py()
        return (cell["bytes"] if isinstance(cell, dict) else cell) or Corrupt("its row holds no bytes")

    def fetch(self, span: range) -> list[Raw]:
        return [self._read(index) for index in span]
