"""Filters and warps for batches of square luminance images, float32 (..., side, side).

A point has coordinates (x, y) that run from −1 to 1 across the frame. A transform is a 3 × 3 affine matrix that takes
a point of one image, as (x, y, 1), to the matching point of another.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from gpucopy.hardware import tiling


class Band(NamedTuple):
    """The standard deviations of a difference of Gaussians, in pixels. Noise lies above the band, lighting below."""

    fine: float
    coarse: float


def in_parts(function: Callable[..., tuple[Tensor, ...]], *batches: Tensor, values_each: int) -> tuple[Tensor, ...]:
    """`function` of these batches, for as many rows at a time as fit the device's caches at `values_each` a row."""
    step = max(1, tiling(batches[0].device).values // values_each)
    parts = zip(*(batch.split(step) for batch in batches), strict=True)
    results = [function(*part) for part in parts]
    return tuple(map(torch.cat, zip(*results, strict=True)))


@functools.cache
def _gaussian_matrix(side: int, new_side: int, sigma: float, device: torch.device) -> Tensor:
    """(side, new_side): each column holds the weights of one output pixel."""
    pixels = torch.arange(side, dtype=torch.float32, device=device) + 0.5
    centres = (torch.arange(new_side, dtype=torch.float32, device=device) + 0.5) * (side / new_side)
    deviations = (pixels[:, None] - centres) / sigma
    weights = torch.exp(-deviations.square() / 2) * (deviations.abs() < 5)  # denormal tails would slow a CPU down
    return weights / weights.sum(0)


def blur(images: Tensor, sigma: float, new_side: int | None = None) -> Tensor:
    """A Gaussian blur, sampled on a grid of `new_side`. As two matrix products, it is fast on every device."""
    side = images.shape[-1]
    weights = _gaussian_matrix(side, new_side or side, sigma, images.device)
    return weights.T @ (images @ weights)


def shrink(images: Tensor, new_side: int) -> Tensor:
    side = images.shape[-1]
    return images if new_side == side else blur(images, 0.4 * side / new_side, new_side)


def band_pass(images: Tensor, band: Band) -> Tensor:
    return blur(images, band.fine).sub_(blur(images, band.coarse))


@functools.cache
def _difference_matrix(side: int, device: torch.device) -> Tensor:
    return torch.gradient(torch.eye(side, dtype=torch.float32, device=device), dim=1)[0]


def gradients(images: Tensor) -> tuple[Tensor, Tensor]:
    """Central differences along x and along y, in grey levels a pixel."""
    differences = _difference_matrix(images.shape[-1], images.device)
    return images @ differences, differences.T @ images


@functools.cache
def pixel_centres(side: int, device: torch.device) -> Tensor:
    """(side², 3): each pixel's (x, y, 1), row by row."""
    steps = (torch.arange(side, dtype=torch.float32, device=device) + 0.5) * (2 / side) - 1
    y, x = torch.meshgrid(steps, steps, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], dim=2).flatten(0, 1)


def warp(images: Tensor, transforms: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Read each of the images (n, s, s) at the points that its transforms (n, ..., 3, 3) give for a grid of `side`.

    Returns the values, (n, ..., side, side), and a mask of that shape that is 1 where the point lies in the image.
    """
    points = transforms[..., :2, :] @ pixel_centres(side, images.device).T  # (n, ..., 2, side²)
    x, y = points.unbind(-2)
    inside = torch.maximum(x.abs(), y.abs()).le_(1)
    grid = points.reshape(len(images), -1, 2, side**2).mT
    values = grid_sample(images[:, None], grid, padding_mode="border", align_corners=False)
    shape = (*transforms.shape[:-2], side, side)
    return values.view(shape), inside.view(shape)


def scalings(x: Tensor, y: Tensor) -> Tensor:
    """The transforms (n, 3, 3) that multiply the coordinates by these factors (n,)."""
    return torch.diag_embed(torch.stack([x, y, torch.ones_like(x)], dim=1))
