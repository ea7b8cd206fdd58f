"""Features on disk, one file per shard, named by a digest of everything that they depend on."""

import json
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpucopy.errors import InputError, brief
from gpucopy.storage import load_tensors, save_tensors, text_digest, write_files

if TYPE_CHECKING:
    from gpucopy.embedding.batching import Shard

FORMAT = "gpucopy-cache"
VERSION = 5  # raise it whenever decoding, resizing or a backbone's arithmetic changes
_DESCRIPTION = "gpucopy-entry.json"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gpucopy")
    return Path(os.environ.get("GPUCOPY_CACHE") or default).expanduser()


class Cache:
    """The shards of one source under one recipe. Two runs may share it: each file appears whole or not at all.

    `file_names` has the `file_name` of each span of the source that will be asked for.
    """

    def __init__(self, source: str, backbone: str, recipe: str, file_names: dict[range, str | None]) -> None:
        self._description = {"source": source, "backbone": backbone}
        self._folder = cache_folder() / text_digest(f"{VERSION}:{source}:{recipe}")
        self._paths = {span: self._folder / name for span, name in file_names.items() if name}
        self._is_writable = True

    @staticmethod
    def file_name(number: int, stamp: str | None) -> str | None:
        return f"{number:06d}-{text_digest(stamp)}.safetensors" if stamp else None

    def holds(self, span: range) -> bool:
        return span in self._paths and self._paths[span].exists()

    def load(self, span: range) -> "Shard | None":
        """None if its file is missing or damaged."""
        try:
            tensors, failures = load_tensors(self._paths[span], FORMAT, VERSION)
        except InputError:
            return None
        return tensors, dict(failures)

    def store(self, span: range, shard: "Shard") -> None:
        if not self._is_writable or span not in self._paths:
            return
        tensors, failures = shard
        try:
            if not (self._folder / _DESCRIPTION).exists():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds thumbnails
                write_files(self._folder, {_DESCRIPTION: json.dumps(self._description)})
            save_tensors(self._paths[span], FORMAT, VERSION, tensors, list(failures.items()))
        except OSError as error:
            self._is_writable = False
            warnings.warn(f"going on without saving features to {self._folder}: {brief(error)}", stacklevel=2)

    def prune(self) -> None:
        """Delete the shards of the source's earlier states. `file_names` must cover the whole source."""
        if os.access(self._folder, os.W_OK):
            for path in set(self._folder.glob("*.safetensors")) - set(self._paths.values()):
                path.unlink(missing_ok=True)


class Entry(NamedTuple):
    folder: Path
    source: str
    backbone: str
    size: int  # bytes


def entries() -> list[Entry]:
    found = []
    for description in sorted(cache_folder().glob(f"*/{_DESCRIPTION}")):
        folder = description.parent
        size = sum(file.stat().st_size for file in folder.iterdir())
        found.append(Entry(folder, size=size, **json.loads(description.read_bytes())))
    return found
