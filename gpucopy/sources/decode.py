"""Turns what a source delivers into uint8 RGB batches in NCHW order.

Some files can be shown in more than one way. The main rendering is upright and on white, as a viewer shows it. A
trainer may have ignored the EXIF orientation, dropped the alpha channel or laid the image on black, and its model then
copies that. Those other renderings are the image's *variants*.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gpucopy.errors import brief
from gpucopy.sources.codecs import decode_file, pixels_of
from gpucopy.sources.values import BLACK, BitDepthError, Reading, quantise, to_rgb

MAX_FILE_BYTES = 2**30
PIXELS_PER_BYTE = 4  # of a JPEG photograph, roughly
RUN_PIXELS = 2**17  # small images are joined up to this size, which still fits in a core's cache


class Corrupt(NamedTuple):
    """Stands in for an image that its source could not deliver."""

    reason: str


class FilePart(NamedTuple):
    """An image file that lies uncompressed inside another file, where a worker can read it by itself."""

    path: str
    offset: int
    size: int


TOO_LARGE = Corrupt(f"it is larger than {MAX_FILE_BYTES:,} bytes")

# What a source delivers: an image file (its path, its place or its bytes), a picture, or a whole batch in NCHW order.
Raw = str | FilePart | bytes | Corrupt | Image.Image | Tensor


class Decoded(NamedTuple):
    """The outcome of one job. A run is a batch (n, 3, h, w) of consecutive images, or what was made of it."""

    runs: list[Any]
    variant_runs: list[Any]
    variant_counts: list[int]  # for each image that could be read
    failures: dict[int, str]  # why the others could not, by position


def decode(raws: Sequence[Raw], reading: Reading, finish: Callable[[Tensor], Any] = lambda run: run) -> Decoded:
    """`finish` gets each run at once, so that it can shrink large images before the next ones are decoded."""
    main, variants = _Runs(finish), _Runs(finish)
    variant_counts: list[int] = []
    failures: dict[int, str] = {}
    for raw in raws:
        if isinstance(raw, Tensor):
            orientations = [raw if raw.ndim == 2 else quantise(raw, reading)]
        else:
            try:
                orientations = _decode_one(raw, reading)
            except BitDepthError:
                raise
            except Exception as error:  # the decoders raise many types
                failures[len(variant_counts) + len(failures)] = brief(error)
                continue
        batch = orientations[0]
        main.add(batch if batch.ndim == 2 else to_rgb(batch))
        for own_variants in _variants(orientations):
            variant_counts.append(len(own_variants))
            for variant in own_variants:
                variants.add(variant)
    return Decoded(main.close(), variants.close(), variant_counts, failures)


def _decode_one(raw: str | FilePart | bytes | Corrupt | Image.Image, reading: Reading) -> list[Tensor]:
    """uint8 (1, channels, h, w), for each of the image's orientations."""
    arrays = [pixels_of(raw)] if isinstance(raw, Image.Image) else decode_file(read_bytes(raw))
    return [quantise(torch.from_numpy(array[None].transpose(0, 3, 1, 2)), reading) for array in arrays]


def read_bytes(raw: str | FilePart | bytes | Corrupt) -> bytes:
    if isinstance(raw, Corrupt):
        raise OSError(raw.reason)
    if isinstance(raw, bytes):
        return raw
    if isinstance(raw, FilePart):
        with Path(raw.path).open("rb") as file:
            file.seek(raw.offset)
            return file.read(raw.size)
    with open(raw, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib costs as much as a small file's decoding)
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise OSError(TOO_LARGE.reason)
        return file.read()


def _variants(orientations: list[Tensor]) -> list[list[Tensor]]:
    """For each image of a batch, its renderings (1, 3, h, w) other than the main one."""
    upright = orientations[0]
    has_alpha = upright.ndim == 4 and upright.shape[1] == 4
    if len(orientations) == 1 and not has_alpha:
        return [[]] * len(upright)
    variants = []
    for row in range(len(upright)):
        renderings = [each for batch in orientations for each in _backgrounds(batch[row : row + 1])]
        variants.append(renderings[1:])
    return variants


def _backgrounds(image: Tensor) -> list[Tensor]:
    """One image on white and, if it is transparent anywhere, also on black and without its alpha channel."""
    if image.shape[1] != 4 or image[:, 3].min() == 255:
        return [to_rgb(image)]
    on_white, on_black, without_alpha = to_rgb(image), to_rgb(image, BLACK), image[:, :3]
    is_new = not (without_alpha.equal(on_white) or without_alpha.equal(on_black))
    return [on_white, on_black, without_alpha] if is_new else [on_white, on_black]


class _Runs:
    """Joins consecutive small batches of one shape, since each torch call costs as much as a small image."""

    def __init__(self, finish: Callable[[Tensor], Any]) -> None:
        self._finish = finish
        self._finished: list[Any] = []
        self._open: list[Tensor] = []
        self._values = 0

    def add(self, batch: Tensor) -> None:
        if self._open and (batch.shape[1:], batch.device) != (self._open[0].shape[1:], self._open[0].device):
            self.close()
        self._open.append(batch)
        self._values += batch.numel()
        if self._values >= 3 * RUN_PIXELS:
            self.close()

    def close(self) -> list[Any]:
        """Finish the open run, and return all the runs so far."""
        if self._open:
            self._finished.append(self._finish(join(self._open)))
        self._open, self._values = [], 0
        return self._finished


def join(batches: list[Tensor]) -> Tensor:
    """`torch.cat`. Pixels on the host are copied on one core, as torch would wait for those that the workers use."""
    if len(batches) == 1:
        return batches[0]
    if all(batch.is_cpu and batch.dtype in (torch.uint8, torch.int8) for batch in batches):
        return torch.from_numpy(np.concatenate([batch.numpy() for batch in batches]))
    return torch.cat(batches)


def count_of(raws: Iterable[Raw]) -> int:
    return sum(len(raw) if isinstance(raw, Tensor) else 1 for raw in raws)


def likely_pixels(raw: Raw) -> int:
    """Without decoding it."""
    if isinstance(raw, str):
        with contextlib.suppress(OSError):  # which decoding will name
            return PIXELS_PER_BYTE * os.stat(raw).st_size  # noqa: PTH116 (pathlib doubles the cost)
    if isinstance(raw, FilePart):
        return PIXELS_PER_BYTE * raw.size
    if isinstance(raw, bytes):
        return PIXELS_PER_BYTE * len(raw)
    if isinstance(raw, Image.Image):
        return raw.width * raw.height
    return raw.numel() // 3 if isinstance(raw, Tensor) else 0
