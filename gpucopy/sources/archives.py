"""Image files inside a zip or tar archive."""

import functools
import io
import posixpath
import tarfile
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpucopy.errors import InputError, brief
from gpucopy.sources.decode import MAX_FILE_BYTES, TOO_LARGE, Corrupt, FilePart, Raw, read_bytes
from gpucopy.sources.names import (
    SIGNATURE_BYTES,
    is_image,
    natural_order,
    safe_relative,
    side_files,
    without_hidden,
    without_masks,
)
from gpucopy.sources.saving import save_bytes
from gpucopy.sources.source import Container

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)  # RuntimeError: it has a password
MAX_LINKS = 40  # in a row, as on Linux

Member = tuple[Any, ...]  # a file's name, and then whatever its kind of archive needs to read it


class Archive(Container):
    is_encoded = True
    images: list[Member]

    @abstractmethod
    def _members(self) -> list[Member]:
        """Every file, in the order in which they are cheapest to read."""

    @abstractmethod
    def _read(self, member: Member) -> bytes | FilePart | Corrupt: ...

    def _keep(self, images: list[Member]) -> None:
        names = set(without_masks(without_hidden((member[0] for member in images), self.path)))
        self.images = [member for member in images if member[0] in names]
        self.count = len(self.images)
        self.close()

    def fetch(self, span: range) -> list[Raw]:
        return [self._read(self.images[index]) for index in span]

    def name(self, index: int) -> str:
        return f"{self.label}/{self.images[index][0]}"

    def base_folder(self) -> Path:
        """As if it were unpacked beside itself."""
        stem = Path(self.path.name.removesuffix(".gz")).stem
        return self.path.parent.resolve() / stem

    def copy_to(self, folder: Path, positions: Sequence[int]) -> None:
        members = self._members()
        beside = side_files([image[0] for image in self.images], (member[0] for member in members))
        chosen = {self.images[position] for position in positions}
        side_names = {name for image in chosen for name in beside[image[0]]}
        for member in members:
            if member in chosen or member[0] in side_names:
                save_bytes(read_bytes(self._read(member)), folder / safe_relative(member[0]))


class Zip(Archive):
    """A member is its name and its number in the archive's directory."""

    def __init__(self, path: Path, label: str) -> None:
        super().__init__(path, label)
        images = [member for member in self._members() if is_image(member[0], self._read_start)]
        self._keep(sorted(images, key=lambda member: natural_order(member[0])))

    @functools.cached_property
    def _file(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self.path)

    def _members(self) -> list[Member]:
        return [(info.filename, number) for number, info in enumerate(self._file.infolist()) if not info.is_dir()]

    def _read_start(self, name: str) -> bytes:
        try:
            with self._file.open(name) as file:
                return file.read(SIGNATURE_BYTES)
        except ZIP_ERRORS as error:
            raise InputError(f"{name} in {self.path} could not be read: {brief(error)}") from error

    def _read(self, member: Member) -> bytes | Corrupt:
        info = self._file.infolist()[member[1]]
        try:
            return self._file.read(info) if info.file_size <= MAX_FILE_BYTES else TOO_LARGE
        except ZIP_ERRORS as error:
            return Corrupt(brief(error))


class Tar(Archive):
    """A member is its name, and its content's offset and size. The offset is None for a link that leads outside.

    Images come in the archive's own order, which is the only cheap one once it is compressed.
    """

    def __init__(self, path: Path, label: str) -> None:
        super().__init__(path, label)
        self._is_compressed = not isinstance(self._file.fileobj, io.BufferedReader)
        self._location = str(path.resolve())
        self._keep([member for member in self._members() if self._is_image(member)])

    @functools.cached_property
    def _file(self) -> Any:
        return tarfile.open(self.path)

    def _members(self) -> list[Member]:
        entries = [entry for entry in self._file if not entry.isdir()]
        # tarfile takes a cut between two members for the end, which would lose the rest silently.
        if self._read_at(self._file.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise InputError(f"{self.path} is cut short or damaged after {len(entries)} files")
        has_links = not all(entry.isfile() for entry in entries)
        by_name = {posixpath.normpath(entry.name): entry for entry in entries} if has_links else {}
        return [(entry.name, *_locate(entry, by_name)) for entry in entries]

    def _is_image(self, member: Member) -> bool:
        name, offset, size = member
        return is_image(name, lambda _: b"" if offset is None else self._read_at(offset, min(size, SIGNATURE_BYTES)))

    def _read_at(self, offset: int, size: int) -> bytes:
        self._file.fileobj.seek(offset)
        return self._file.fileobj.read(size)

    def _read(self, member: Member) -> bytes | FilePart | Corrupt:
        _, offset, size = member
        if offset is None:
            return Corrupt("it links to a file outside the archive")
        if size > MAX_FILE_BYTES:
            return TOO_LARGE
        return self._read_at(offset, size) if self._is_compressed else FilePart(self._location, offset, size)


def _locate(entry: tarfile.TarInfo, by_name: dict[str, tarfile.TarInfo]) -> tuple[int | None, int]:
    """The offset and size of an entry's content, following links inside the archive."""
    for _ in range(MAX_LINKS):
        if entry.isfile():
            return entry.offset_data, entry.size
        folder = posixpath.dirname(entry.name) if entry.issym() else ""  # a hard link starts from the top
        target = by_name.get(posixpath.normpath(posixpath.join(folder, entry.linkname)))
        if target is None:
            break
        entry = target
    return None, 0
