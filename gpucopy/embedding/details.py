"""What is kept of a large image beyond its thumbnail, so that a pair can be verified without the originals."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

LUMINANCE_SIDE = 96
LARGE_SIDE = 48  # below this, an image holds little that its 32 × 32 thumbnail does not
PATCH_DIMENSIONS, REGION_DIMENSIONS = 32, 256


class Details(NamedTuple):
    """`sizes` has a row for every image. The rest have one for each large image, in the same order."""

    sizes: Tensor  # int32 (n, 2): height and width
    luminance: Tensor | None = None  # uint8 (large, 96, 96)
    patches: Tensor | None = None  # int8 (large, 256, 32); only from a backbone with patch tokens
    regions: Tensor | None = None  # int8 (large, 9, 256); likewise


def is_large(height: int, width: int) -> bool:
    return min(height, width) >= LARGE_SIDE


def are_large(sizes: Tensor) -> Tensor:
    """`is_large` for each row of `Details.sizes`."""
    return sizes.amin(1) >= LARGE_SIDE


def to_luminance(images: Tensor) -> Tensor:
    """Rec. 601 luma: RGB (n, 3, h, w) to float32 (n, h, w)."""
    red, green, blue = images.float().unbind(1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def describe_luminance(resized: Tensor) -> dict[str, Tensor]:
    """Of large images that were resized to uint8 (n, 3, 96, 96)."""
    return {"luminance": to_luminance(resized).round_().to(torch.uint8)}


def describe_tokens(tokens: Tensor) -> dict[str, Tensor]:
    """Of large images' patch tokens, float32 (n, 256, d). Call it under `exact_math`."""
    grid = tokens.unflatten(1, (16, 16)).permute(0, 3, 1, 2)
    region_means = avg_pool2d(grid, kernel_size=6, stride=5).flatten(2).mT
    return {"patches": _compress(tokens, PATCH_DIMENSIONS), "regions": _compress(region_means, REGION_DIMENSIONS)}


def _compress(vectors: Tensor, dimensions: int) -> Tensor:
    """Only directions are kept, so each vector is scaled to fill the range of int8."""
    projected = vectors @ _random_projection(vectors.shape[-1], dimensions, vectors.device)
    return (127 * normalize(projected, p=torch.inf, dim=-1)).round_().to(torch.int8)


@functools.cache
def _random_projection(width: int, dimensions: int, device: torch.device) -> Tensor:
    """Orthonormal columns (width, dimensions). Saved files depend on them, and NumPy's RandomState never changes."""
    basis, triangle = np.linalg.qr(np.random.RandomState(0).standard_normal((width, dimensions)))
    unique_basis = basis * np.sign(triangle.diagonal())
    return torch.from_numpy(unique_basis).to(device, torch.float32)
