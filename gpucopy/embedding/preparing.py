"""A worker's share of embedding: decode, frame and resize a job's images, and make what is kept of their pixels."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpucopy.embedding import details
from gpucopy.errors import InputError
from gpucopy.hardware import exact_math
from gpucopy.memory import is_out_of_memory
from gpucopy.resize import THUMBNAIL, frame, resize, thumbnails
from gpucopy.sources.decode import Decoded, Raw, decode, join
from gpucopy.sources.values import Reading

HOST = torch.device("cpu")


class Prepared(NamedTuple):
    """Consecutive images that can go through the backbone together."""

    images: Tensor  # (n, 3, h, w)
    is_input: bool  # whether they have been through the backbone's `prepare`
    are_large: list[bool]  # by their original sizes
    kept: dict[str, Tensor]  # thumbnails and details, by name


class _Resized(NamedTuple):
    """Consecutive images of one original size, at each size that is needed."""

    images: Tensor
    is_input: bool
    sizes: list[tuple[int, int]]
    thumbnails: Tensor
    for_luminance: Tensor | None  # only of large images


@dataclass(frozen=True)
class Preparation:
    """Called with a job, it gives runs of `Prepared`. It holds no network, so it is cheap to send to a process."""

    prepare: Callable[[Tensor], Tensor] | None  # the backbone's; None if it needs only the thumbnails
    input_size: tuple[int, int] | None
    device: torch.device

    def __call__(self, raws: list[Raw], reading: Reading) -> Decoded:
        if not any(isinstance(raw, Tensor) for raw in raws):
            return self._decode(raws, reading, device=None)
        # Tensors come in the feeding thread, and whole batches of them are resized faster on the device.
        with exact_math():
            try:
                return self._decode(raws, reading, self.device)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            on_host = [raw.cpu() if isinstance(raw, Tensor) else raw for raw in raws]
            return self._decode(on_host, reading, HOST)

    def _decode(self, raws: list[Raw], reading: Reading, device: torch.device | None) -> Decoded:
        decoded = decode(raws, reading, functools.partial(self._resize, reading=reading, device=device))
        return decoded._replace(runs=self._merge(decoded.runs), variant_runs=self._merge(decoded.variant_runs))

    def _resize(self, run: Tensor, reading: Reading, device: torch.device | None) -> _Resized:
        if run.ndim != 4:
            raise InputError(f"{reading.role} mixes images and features")
        if device is not None:
            run = upload(run, device, copy=True)  # its source may overwrite it
        images = frame(run, reading.resize, reading.crop)
        count, _, height, width = images.shape

        # Images that would grow are left as they are: they are cheaper to move so, and the device enlarges them.
        is_input = self.input_size is not None and height * width > math.prod(self.input_size)
        if self.prepare is None:
            inputs, is_input = thumbnails(images), True
        else:
            inputs = self.prepare(images) if is_input else images

        versions = [images, inputs]
        for_luminance = None
        if details.is_large(height, width):
            for_luminance = _resize_cheapest(versions, details.LUMINANCE_SIDE)
            versions.append(for_luminance)
        small = inputs if self.prepare is None else _resize_cheapest(versions, THUMBNAIL)
        return _Resized(inputs, is_input, [(height, width)] * count, small, for_luminance)

    def _merge(self, runs: list[_Resized]) -> list[Prepared]:
        """One run, unless the backbone takes images at their own size."""
        if self.input_size is not None and len(set(map(_form, runs))) > 1:
            runs = list(map(self._as_input, runs))
        return [_join(list(alike)) for _, alike in itertools.groupby(runs, _form)]

    def _as_input(self, run: _Resized) -> _Resized:
        if run.is_input or self.prepare is None:
            return run
        return run._replace(images=self.prepare(run.images), is_input=True)


def _resize_cheapest(versions: list[Tensor], side: int) -> Tensor:
    """Resizing costs by the pixels read, so start from the smallest version of the images with detail to spare."""
    original, *others = versions
    detailed = [each for each in others if each.dtype == torch.uint8 and min(each.shape[2:]) >= 2 * side]
    return resize(min([original, *detailed], key=Tensor.numel), side, side)


def _form(run: _Resized) -> tuple[bool, torch.Size]:
    return run.is_input, run.images.shape[1:]


def _join(runs: list[_Resized]) -> Prepared:
    sizes = [size for run in runs for size in run.sizes]
    kept = {
        "thumbnails": join([run.thumbnails for run in runs]).contiguous(),
        "sizes": torch.tensor(sizes, dtype=torch.int32, device=HOST),
    }
    if large := [run.for_luminance for run in runs if run.for_luminance is not None]:
        kept |= details.describe_luminance(join(large))
    images = join([run.images for run in runs])
    return Prepared(images, runs[0].is_input, [details.is_large(*size) for size in sizes], kept)


def upload(images: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """Through pinned memory, so that the host need not wait for the GPU."""
    if device.type == "cuda" and not images.is_cuda:
        pinned = torch.empty_like(images, pin_memory=True)
        np.copyto(pinned.numpy(), images.numpy())  # torch would copy on every core, which the workers need
        return pinned.to(device, non_blocking=True)
    return images.to(device, copy=copy)
