"""Bicubic resizing of uint8 batches (n, channels, h, w), as Pillow does it, on whichever device holds them."""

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
    """For CUDA, where torch's own kernel takes no bytes and runs out of shared memory on large photographs.

    Like Pillow, it resizes the width and then the height, and rounds to bytes after each.
    """
    across = _weights(images.shape[3], width, images.device)
    down = _weights(images.shape[2], height, images.device)
    narrowed = (images.float() @ across.T).round_().clamp_(0, 255)
    return (down @ narrowed).round_().clamp_(0, 255).to(torch.uint8)


@functools.lru_cache(maxsize=256)
def _weights(old: int, new: int, device: torch.device) -> Tensor:
    """The share (new, old) that each old pixel has in each new one.

    The kernel is cubic convolution with a = -0.5 (Keys 1981), widened by the scale when shrinking:
    1.5 x³ - 2.5 x² + 1 for a distance x below 1, and -0.5 (x - 1)(x - 2)² from 1 to 2.
    """
    scale = old / new
    old_centres = torch.arange(old, dtype=torch.float64, device=device) + 0.5
    new_centres = (torch.arange(new, dtype=torch.float64, device=device) + 0.5) * scale
    distances = (old_centres - new_centres[:, None]).abs() / max(1, scale)
    inner = (1.5 * distances - 2.5) * distances**2 + 1
    outer = -0.5 * (distances - 1) * (distances - 2) ** 2
    kernel = torch.where(distances < 1, inner, outer * (distances < 2))
    return (kernel / kernel.sum(1, keepdim=True)).float()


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
