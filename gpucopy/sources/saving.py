"""Writes single images into a folder, without loss and without ever replacing a file."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image
from torch import Tensor

from gpucopy.errors import InputError
from gpucopy.sources.decode import Raw, read_bytes
from gpucopy.sources.names import suffix_by_content

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def new_file(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return path.open("xb")
    except FileExistsError:
        raise InputError(f"two of the files to be written have the same name, {path.name}") from None


def save_bytes(content: bytes, path: Path) -> None:
    with new_file(path) as file:
        file.write(content)


def save_raw(raw: Raw, folder: Path, stem: str) -> None:
    """An image that has no file name of its own gets the suffix of its format."""
    if isinstance(raw, Tensor):
        with new_file(folder / f"{stem}.npy") as file:
            np.save(file, raw.cpu().numpy())
    elif isinstance(raw, Image.Image):
        kind = "png" if raw.mode in _PNG_MODES else "tiff"
        with new_file(folder / f"{stem}.{kind}") as file:
            raw.save(file, kind)
    else:
        content = read_bytes(raw)
        save_bytes(content, folder / f"{stem}{suffix_by_content(content) or ''}")
