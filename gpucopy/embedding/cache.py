"""Features on disk, one file per shard, named by a digest of everything that they depend on."""

import json
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpucopy.errors import InputError, brief
from gpucopy.storage import load_tensors, save_tensors, text_digest, write_files

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = "gpucopy-cache"
VERSION = 3  # raise it whenever decoding, resizing or a backbone's arithmetic changes
_ABOUT = "gpucopy-entry.json"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gpucopy")
    return Path(os.environ.get("GPUCOPY_CACHE") or default).expanduser()


class Cache:
    """The shards of one source under one recipe. Two runs may share it: each file appears whole or not at all."""

    def __init__(self, source: str, backbone: str, recipe: str) -> None:
        self.about = {"source": source, "backbone": backbone}
        self.folder = cache_folder() / text_digest(f"{VERSION}:{source}:{recipe}")
        self._writable = True

    def path(self, number: int, stamp: str) -> Path:
        return self.folder / f"{number:06d}-{text_digest(stamp)}.safetensors"

    def load(self, path: Path) -> tuple[dict[str, "Tensor"], Any] | None:
        try:
            return load_tensors(path, FORMAT, VERSION)
        except InputError:  # missing or damaged: it will be computed again
            return None

    def store(self, path: Path, tensors: dict[str, "Tensor"], details: Any) -> None:
        if not self._writable:
            return
        try:
            if not (self.folder / _ABOUT).exists():
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds thumbnails
                write_files(self.folder, {_ABOUT: json.dumps(self.about)})
            save_tensors(path, FORMAT, VERSION, tensors, details)
        except OSError as error:
            self._writable = False
            warnings.warn(f"going on without saving features to {self.folder}: {brief(error)}", stacklevel=2)

    def prune(self, current: set[Path | None]) -> None:
        """Delete the shards of the source's earlier states."""
        for path in set(self.folder.glob("*.safetensors")) - current:
            if os.access(self.folder, os.W_OK):
                path.unlink(missing_ok=True)


class Entry(NamedTuple):
    folder: Path
    source: str
    backbone: str
    size: int


def entries() -> list[Entry]:
    return [
        Entry(
            about.parent, **json.loads(about.read_bytes()), size=sum(f.stat().st_size for f in about.parent.iterdir())
        )
        for about in sorted(cache_folder().glob(f"*/{_ABOUT}"))
    ]
