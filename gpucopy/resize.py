"""Bicubic resizing of uint8 batches, as Pillow does it, on whichever device holds them."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from gpucopy.errors import InputError

THUMBNAIL = 32


def resize(images: Tensor, height: int, width: int) -> Tensor:
    if images.shape[2:] == (height, width):
        return images
    if images.is_cuda:
        return resize_by_products(images, height, width)
    return interpolate(images, (height, width), mode="bicubic", antialias=True)


def resize_by_products(images: Tensor, height: int, width: int) -> Tensor:
    """For CUDA, where torch's own kernel takes no bytes and runs out of shared memory on large photographs."""
    rows = (images.float() @ _weights(images.shape[3], width, images.device).T).round_().clamp_(0, 255)
    return (_weights(images.shape[2], height, images.device) @ rows).round_().clamp_(0, 255).to(torch.uint8)


@functools.lru_cache(maxsize=256)
def _weights(old: int, new: int, device: torch.device) -> Tensor:
    sources, targets = (torch.arange(size, dtype=torch.float64, device=device) + 0.5 for size in (old, new))
    gaps = (sources - targets[:, None] * (old / new)).abs() / max(1, old / new)
    cubic = torch.where(gaps < 1, (1.5 * gaps - 2.5) * gaps**2 + 1, (gaps < 2) * -0.5 * (gaps - 1) * (gaps - 2) ** 2)
    return (cubic / cubic.sum(1, keepdim=True)).float()


def frame(images: Tensor, shorter_side: int | None, crop: int | None) -> Tensor:
    """torchvision's Resize(shorter_side), then its CenterCrop(crop)."""
    if shorter_side:
        height, width = (int(shorter_side * side / min(images.shape[2:])) for side in images.shape[2:])
        images = resize(images, height, width)
    if crop:
        height, width = images.shape[2:]
        if crop > min(height, width):
            raise InputError(f"crop={crop} is larger than an image of {width} × {height} pixels; give resize too")
        top, left = round((height - crop) / 2), round((width - crop) / 2)
        images = images[:, :, top : top + crop, left : left + crop]
    return images


def thumbnails(images: Tensor) -> Tensor:
    return resize(images, THUMBNAIL, THUMBNAIL)
