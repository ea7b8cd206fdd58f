"""One batch of samples: what a model returned becomes uint8 images, and then what is kept until the evaluation."""

import dataclasses
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gpucopy.embedding.embedded import Draw, Embedded
from gpucopy.errors import InputError
from gpucopy.monitor.joining import join_embedded, join_lists
from gpucopy.resize import THUMBNAIL, resize
from gpucopy.sources.decode import Raw, count_of
from gpucopy.sources.objects import unpack_all
from gpucopy.sources.values import Reading, check_fills, to_uint8

# Up to MAX_STRAY_SHARE of the values may lie outside the value range by more than OVERSHOOT of its width.
OVERSHOOT, MAX_STRAY_SHARE = 0.1, 0.05
PREVIEW_SIDE = 256

Group = str | int


class DivergedError(InputError):
    """The samples' values are far outside their range, as when training has diverged."""


class NotFiniteError(DivergedError):
    """The samples hold NaN or infinity."""


class Batch(NamedTuple):
    """Each list has an item for each image, or is empty."""

    images: Embedded
    previews: list[bytes | None]  # small JPEG files for the report's page
    groups: list[Group]
    draws: list[Draw]


def read_images(result: Any, reading: Reading, strict: bool = False) -> list[Raw]:
    """The images in what a model returned, with tensors as uint8 (n, 3, h, w) or as features (n, d).

    `strict` also refuses floats that fit the value range but plainly belong to another.
    """
    raws = unpack_all(result, "sample")
    return [to_pixels(raw, reading, strict) if isinstance(raw, Tensor) else raw for raw in raws]


def to_pixels(values: Tensor, reading: Reading, strict: bool = False) -> Tensor:
    """Clamp a sampler's slight overshoot, and round to uint8. Features (n, d) pass unchanged."""
    if values.is_floating_point() and not values.isfinite().all():
        raise NotFiniteError("the samples have NaN or infinite values")
    if values.ndim == 2:
        return values
    if values.is_floating_point():
        low, high = reading.value_range
        margin = OVERSHOOT * (high - low)
        is_stray = (values < low - margin) | (values > high + margin)
        if is_stray.float().mean() > MAX_STRAY_SHARE:
            raise DivergedError(
                f"the samples run from {values.min():.3g} to {values.max():.3g}, well outside value_range "
                f"({low:g}, {high:g}). State the true range, and clamp the samples to it."
            )
        if strict:
            check_fills(float(values.min()), float(values.max()), reading)
        values = values.clamp(low, high)
    return to_uint8(values, reading)


def read_groups(result: Any, raws: list[Raw]) -> list[Group]:
    """The groups in a result of the form `(images, groups)` or `{"images": ..., "groups": ...}`; else none."""
    if isinstance(result, Mapping) and "groups" in result:
        return check_groups(result["groups"], count_of(raws))
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    groups = _as_groups(result[1], count_of(raws)) if is_pair else None
    return groups or []  # a second item of another kind, such as latents or a loss, is passed over


def check_groups(given: Any, count: int) -> list[Group]:
    groups = _as_groups(given, count)
    if groups is None:
        raise InputError(f"groups must be {count} strings or whole numbers, one for each image, not {given!r:.80}")
    return groups


def _as_groups(given: Any, count: int) -> list[Group] | None:
    if isinstance(given, Tensor | np.ndarray):
        given = given.tolist() if given.ndim == 1 else None
    if not isinstance(given, list | tuple | range) or len(given) != count:
        return None
    groups: list[Any] = [group.tolist() if isinstance(group, Tensor | np.generic) else group for group in given]
    return groups if all(isinstance(group, Group) for group in groups) else None


def make_previews(raws: list[Raw]) -> list[bytes | None]:
    """The samples themselves are not kept, and their thumbnails are too small to judge a copy by."""
    previews: list[bytes | None] = []
    for raw in raws:
        if isinstance(raw, Image.Image):
            raw = torch.from_numpy(np.array(raw.convert("RGB"))).permute(2, 0, 1)[None]
        if not isinstance(raw, Tensor) or raw.ndim != 4 or max(raw.shape[2:]) <= THUMBNAIL:
            previews += [None] * count_of([raw])
            continue
        scale = min(1, PREVIEW_SIDE / max(raw.shape[2:]))
        height, width = (max(1, round(side * scale)) for side in raw.shape[2:])
        previews += map(_encode, resize(raw.cpu(), height, width))
    return previews


def _encode(image: Tensor) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, "jpeg", quality=92, subsampling=0)
    return file.getvalue()


def _decode(preview: bytes | None) -> Tensor | None:
    if preview is None:
        return None
    return torch.from_numpy(np.array(Image.open(io.BytesIO(preview)))).permute(2, 0, 1)


def join_batches(own_batches: list[Batch]) -> tuple[Embedded, list[Group] | None]:
    """Every rank's samples in rank order, and their groups. Every rank must call it."""
    previews = join_lists(preview for batch in own_batches for preview in batch.previews)
    groups = join_lists(group for batch in own_batches for group in batch.groups)
    draws = join_lists(draw for batch in own_batches for draw in batch.draws)
    if not previews:
        raise InputError("there are no samples to evaluate")
    if groups and len(groups) != len(previews):
        raise InputError(f"only {len(groups):,} of {len(previews):,} samples have a group. Either all or none must.")
    samples = dataclasses.replace(
        join_embedded([batch.images for batch in own_batches]),
        name_at="#{}".format,
        original_at=lambda position: _decode(previews[position]),
        draws=draws or None,
    )
    return samples, groups or None
