"""Loose image files: those below a folder, those of a list, or those that a metadata file names."""

import contextlib
import csv
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpucopy.errors import InputError
from gpucopy.sources.decode import Raw
from gpucopy.sources.label_files import NAME_COLUMNS, Record, as_file_name, choose_column, metadata_files, read_records
from gpucopy.sources.names import SIGNATURE_BYTES, is_hidden, is_tool_folder, side_files
from gpucopy.sources.saving import new_file
from gpucopy.sources.source import Source, file_stamp


def walk(folder: str, with_hidden: bool = False) -> list[str]:
    """The relative names of the files below a folder, except in tools' folders such as .git.

    Links are followed, to each folder once.
    """
    seen: set[str] = set()
    hidden_folders: list[tuple[str, str]] = []

    def below(path: str, prefix: str) -> Iterator[str]:
        real_path = os.path.realpath(path)
        if real_path in seen:
            return
        seen.add(real_path)
        folders = []
        with os.scandir(path) as entries:
            for entry in entries:
                if not entry.is_dir():
                    yield prefix + entry.name
                elif not is_tool_folder(entry.name):
                    folders.append(entry)
        # Links last, so that a folder which is also linked to goes by its own name.
        for entry in sorted(folders, key=lambda entry: (entry.is_symlink(), entry.name)):
            if is_hidden(entry.name):
                hidden_folders.append((entry.path, f"{prefix}{entry.name}/"))
            else:
                yield from below(entry.path, f"{prefix}{entry.name}/")

    try:
        names = list(below(folder, ""))
    except OSError as error:
        raise unreadable(error) from error
    # Hidden folders after all others, since a visible link may lead into one.
    while with_hidden and hidden_folders:
        with contextlib.suppress(OSError):
            names += below(*hidden_folders.pop())
    return sorted(names)


def unreadable(error: OSError) -> InputError:
    is_dangling = isinstance(error, FileNotFoundError) and Path(error.filename).is_symlink()
    reason = f"it links to {Path(error.filename).readlink()}, which is not there" if is_dangling else error.strerror
    return InputError(f"{error.filename} may hold images, but cannot be read: {reason}. Mend it, or move it away.")


def read_start(path: str | Path) -> bytes:
    """Enough of a file to tell whether it is an image."""
    file_path = Path(path)
    try:
        if file_path.exists() and not file_path.is_file():  # reading a pipe would wait for ever
            return b""
        with file_path.open("rb") as file:
            return file.read(SIGNATURE_BYTES)
    except OSError as error:
        raise unreadable(error) from error


class Files(Source):
    """`names` are relative to `folder`, or else to the working directory."""

    is_encoded = True

    def __init__(self, names: list[str], folder: Path | None = None) -> None:
        self.names, self.count, self.path = names, len(names), folder
        self._root = str((folder or Path()).resolve())

    def _paths(self, span: range) -> list[str]:
        return [os.path.join(self._root, self.names[index]) for index in span]  # noqa: PTH118 (pathlib is slow)

    def fetch(self, span: range) -> list[Raw]:
        return list(self._paths(span))

    def name(self, index: int) -> str:
        return self.names[index]

    def files(self) -> list[str]:
        return self._paths(range(self.count))

    def origin(self) -> str:
        return self._root if self.path else f"{self._paths(range(1))[0]} and {self.count - 1} more"

    def stamp(self, span: range) -> str | None:
        try:
            return "\n".join(map(file_stamp, self._paths(span)))
        except OSError:  # a dangling link, which decoding will name
            return None

    def base_folder(self) -> Path:
        folders = {Path(os.path.normpath(file)).parent for file in self.files()}
        if self.path:
            folders.add(Path(self._root))
        return Path(os.path.commonpath(list(folders)))

    def copy_to(self, folder: Path, positions: Sequence[int]) -> None:
        base = self.base_folder()
        images = [Path(os.path.normpath(file)) for file in self.files()]
        chosen = [images[position] for position in positions]
        image_folders = {image.parent for image in chosen}
        neighbours = [file.as_posix() for each in image_folders for file in each.iterdir() if file.is_file()]
        beside = side_files([image.as_posix() for image in images], neighbours)
        captions_and_masks = [Path(name) for image in chosen for name in beside[image.as_posix()]]
        for file in {*chosen, *captions_and_masks}:
            with file.open("rb") as original, new_file(folder / file.relative_to(base)) as copy:
                shutil.copyfileobj(original, copy)

        for metadata in metadata_files(image_folders, top=base):
            _copy_metadata(metadata, set(chosen), folder / metadata.relative_to(base))


class Manifest(Files):
    """The images that a metadata file names, as in a Hugging Face image folder."""

    def __init__(self, path: Path) -> None:
        super().__init__([name for name, _ in _named_records(path)], path.parent)
        self._manifest = path.resolve()

    def origin(self) -> str:
        return str(self._manifest)


def _named_records(metadata: Path) -> list[tuple[str, Record]]:
    """Each row of a metadata file, with the name of its image."""
    named = []
    for line, record in read_records(metadata).items():
        column = choose_column(record, NAME_COLUMNS)
        if column is None or not record[column]:
            raise InputError(f"line {line} of {metadata} has no file_name, so it names no image")
        named.append((as_file_name(record[column]), record))
    return named


def _copy_metadata(metadata: Path, images: set[Path], target: Path) -> None:
    """Only the rows of `images`, since a loader fails on a row whose image is missing."""
    named = _named_records(metadata)
    rows = [record for name, record in named if Path(os.path.normpath(metadata.parent / name)) in images]
    with target.open("x", encoding="utf-8", newline="") as file:
        if metadata.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        elif named:
            writer = csv.DictWriter(file, list({column: None for _, record in named for column in record}))
            writer.writeheader()
            writer.writerows(rows)
