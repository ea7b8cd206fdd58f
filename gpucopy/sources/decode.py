"""Files, pictures and arrays of any type become uint8 RGB batches in NCHW order."""

import contextlib
import io
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from gpucopy.errors import InputError, brief
from gpucopy.settings import Range

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 2**30
RANGE_SLACK = 1e-3  # of the range: room for rounding, and a quarter of a grey level
CHANNELS = (1, 3, 4)
# Unreadable kinds (HEIC, JPEG XL) are listed so that they give an error instead of being passed over.
_COMMON = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".tif", ".tiff")
SUFFIXES = (*_COMMON, ".gif", ".ppm", ".pgm", ".avif", ".heic", ".heif", ".jxl")
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")


class Corrupt(NamedTuple):
    """Stands in for an image that its source could not deliver."""

    reason: str


# What a source delivers: a path, a file's bytes, a picture, or a whole batch in NCHW order.
Raw = str | bytes | Image.Image | Corrupt | Tensor


@dataclass(frozen=True)
class Reading:
    """How one source's pixels are to be understood."""

    role: str = "images"
    value_range: Range = (0.0, 1.0)
    resize: int | None = None
    crop: int | None = None
    skip_corrupt: bool = False


class Decoded(NamedTuple):
    runs: list[Tensor]  # consecutive images of one size share a run
    failures: dict[int, str]  # by position in the job


def decode(raws: Sequence[Raw], reading: Reading) -> Decoded:
    # Pictures stay NumPy arrays until they are stacked: for a small one, each torch call is a noticeable cost.
    parts: list[Tensor | np.ndarray] = []
    failures: dict[int, str] = {}
    for raw in raws:
        if isinstance(raw, Tensor):
            parts.append(raw if raw.ndim == 2 else to_uint8(raw, reading))
            continue
        try:
            parts.append(_decode_one(raw, reading))
        except Exception as error:  # Pillow's decoders raise many types
            failures[sum(map(len, parts)) + len(failures)] = brief(error)
    runs = itertools.groupby(parts, key=lambda part: (part.shape[1:], isinstance(part, Tensor) and part.device))
    return Decoded([_join(list(run)) for _, run in runs], failures)


def _join(parts: list[Any]) -> Tensor:
    if isinstance(parts[0], np.ndarray):
        return torch.from_numpy(np.concatenate(parts)).permute(0, 3, 1, 2)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def likely_pixels(raw: Raw) -> int:
    """Without decoding it: a photograph takes about a bit a pixel."""
    if isinstance(raw, Image.Image):
        return raw.width * raw.height
    if isinstance(raw, str):
        with contextlib.suppress(OSError):  # which decoding will name
            return 8 * os.stat(raw).st_size  # noqa: PTH116 (pathlib doubles the cost)
    return raw.numel() // 3 if isinstance(raw, Tensor) else 8 * len(raw) if isinstance(raw, bytes) else 0


def _decode_one(raw: str | bytes | Image.Image | Corrupt, reading: Reading) -> np.ndarray:
    if isinstance(raw, Corrupt):
        raise OSError(raw.reason)
    if isinstance(raw, Image.Image):
        return _pixels(raw, reading)
    try:
        picture = Image.open(io.BytesIO(raw) if isinstance(raw, bytes) else raw, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise OSError(f"it is not an image in any of the formats {', '.join(_FORMATS)}") from None
    with picture:
        check_size(picture.height, picture.width, "it")
        if picture.format != "MPO" and getattr(picture, "is_animated", False):  # MPO: a camera's JPEG with previews
            raise OSError("it holds several frames; save each as a file")
        ImageOps.exif_transpose(picture, in_place=True)
        return _pixels(picture, reading)


def _pixels(picture: Image.Image, reading: Reading) -> np.ndarray:
    """uint8 (1, h, w, 3)."""
    if picture.mode == "RGB":
        return np.frombuffer(picture.tobytes(), np.uint8).reshape(1, picture.height, picture.width, 3)
    if picture.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these to white
        values = np.array(picture, dtype=np.float32)[..., None]
        reading = reading if picture.mode == "F" else Reading("it", (0, 65535))
    elif picture.has_transparency_data:
        values = np.array(picture.convert("RGBA"))
    else:
        return _pixels(picture.convert("RGB"), reading)
    return to_uint8(torch.from_numpy(values).permute(2, 0, 1)[None], reading).permute(0, 2, 3, 1).numpy()


def check_size(height: int, width: int, what: str) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise InputError(f"{what} declares {width} × {height} pixels; an image may have 1 to {MAX_PIXELS:,}")


def channels_first(batch: Tensor, role: str) -> Tensor:
    """(n, h, w), NHWC or NCHW as NCHW. Features, (n, d), pass unchanged."""
    shape = tuple(batch.shape)
    if batch.ndim == 2:
        return batch
    if batch.ndim == 3:
        if shape[2] == 3:
            raise InputError(f"{role} has shape {shape}, which looks like a single image; give a batch of them")
        batch = batch[:, None]
    elif batch.ndim != 4 or (shape[1] in CHANNELS) == (shape[3] in CHANNELS):
        raise InputError(
            f"{role} has shape {shape}. Images must be (n, h, w), or NCHW or NHWC with 1, 3 or 4 channels on "
            "just one of those axes; features must be (n, d)."
        )
    elif shape[3] in CHANNELS:
        batch = batch.permute(0, 3, 1, 2)
    check_size(batch.shape[2], batch.shape[3], role)
    return batch


def to_uint8(batch: Tensor, reading: Reading) -> Tensor:
    """Round as saving to an 8-bit file would. Grey becomes RGB, and transparent parts become white."""
    if batch.dtype != torch.uint8:
        low, high = stated_range(batch.dtype, reading)
        values = batch.float()
        check_within(float(values.amin()), float(values.amax()), batch.dtype, reading)
        batch = ((values - low) * (255 / (high - low))).round_().clamp_(0, 255).to(torch.uint8)
    if batch.shape[1] == 4:
        batch = (255 - (255 - batch[:, :3]) * (batch[:, 3:] / 255)).round_().to(torch.uint8)
    return batch if batch.shape[1] == 3 else batch.expand(-1, 3, -1, -1)


def stated_range(dtype: torch.dtype, reading: Reading) -> Range:
    return reading.value_range if dtype.is_floating_point else (0, {torch.bool: 1, torch.uint16: 65535}.get(dtype, 255))


def check_within(least: float, most: float, dtype: torch.dtype, reading: Reading) -> None:
    low, high = stated_range(dtype, reading)
    if not np.isfinite([least, most]).all():
        raise InputError(f"{reading.role} has NaN or infinite pixel values")
    if least < low - RANGE_SLACK * (high - low) or most > high + RANGE_SLACK * (high - low):
        advice = "State the true range, such as [-1, 1], and clamp a sampler's overshoot."
        raise InputError(
            f"{reading.role} has pixel values from {least:.4g} to {most:.4g}, outside "
            + (f"value_range ({low:g}, {high:g}). {advice}" if dtype.is_floating_point else f"{low} to {high}")
        )


def check_fills(least: float, most: float, reading: Reading) -> None:
    """Refuse floats that fit the stated range but plainly belong to another."""
    low, high = reading.value_range
    if -1 <= least < most <= 1 and ((low <= -0.5 and 0 <= least < 0.02) or high >= 100):
        raise InputError(
            f"{reading.role} has pixel values from {least:.4g} to {most:.4g}, which contradicts value_range "
            f"({low:g}, {high:g}). Each role can have its own: value_range={{'generated': [-1, 1], 'train': [0, 1]}}"
        )
