"""Means, covariances and principal components, in bounded memory."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpucopy.errors import InputError
from gpucopy.features import magnitude, map_rows
from gpucopy.hardware import inner_products, tiling

MAX_DIMENSIONS = 16_384  # a covariance matrix then takes 2 GiB


def chunks(points: Tensor, device: torch.device, values: int | None = None) -> Iterator[Tensor]:
    for part in points.split(max(1, (values or tiling(device).values) // points.shape[1])):
        yield part.to(device)


def mean_and_covariance(points: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Both in float64. Only the upper half is multiplied out."""
    count, dimensions = points.shape
    if dimensions > MAX_DIMENSIONS:
        raise InputError(f"features may have up to {MAX_DIMENSIONS:,} dimensions here, not {dimensions:,}")
    mean = functools.reduce(Tensor.add_, (part.sum(0, dtype=torch.float64) for part in chunks(points, device))) / count
    centre = mean.to(points.dtype)
    # With many points, float32 products of centred chunks, summed in float64, move a Fréchet distance by about 1e-7.
    is_tame = count >= 8 * dimensions and 1e-12 < magnitude(points) < 1e12
    dtype = points.dtype if is_tame else torch.float64
    upper = mean.new_zeros((dimensions, dimensions))
    band = dimensions if device.type == "cuda" else 128
    for part in chunks(points, device, max(tiling(device).values, 2048 * dimensions)):
        centred = (part.to(dtype) - centre).T.contiguous()
        for start in range(0, dimensions, band):
            upper[start : start + band, start:] += inner_products(centred[start:], centred[start : start + band]).T
    scatter = upper.triu() + upper.triu(1).T - count * torch.outer(mean - centre, mean - centre)
    return mean, scatter / max(count - 1, 1)


@dataclass(frozen=True)
class Projection:
    """Principal components. With no `axes`, points only move to the device."""

    mean: Tensor
    axes: Tensor | None

    @classmethod
    def fit(cls, points: Tensor, dimensions: int | None, device: torch.device) -> "Projection":
        if dimensions is None or dimensions >= points.shape[1]:
            return cls(points.new_zeros(0, device=device), None)
        mean, covariance = mean_and_covariance(points, device)
        return cls(mean.to(points.dtype), _leading_eigenvectors(covariance, dimensions).to(points.dtype))

    def __call__(self, points: Tensor) -> Tensor:
        mean, axes = self.mean, self.axes
        if axes is None:
            return points.to(mean.device)
        step = max(1, 4 * tiling(mean.device).values // points.shape[1])
        return map_rows(lambda part: inner_products((part.to(mean.device) - mean).to(axes.dtype), axes.T), points, step)


def _leading_eigenvectors(covariance: Tensor, count: int) -> Tensor:
    if len(covariance) <= 8 * count:
        return torch.linalg.eigh(covariance).eigenvectors[:, -count:].flip(1)
    # Subspace iteration with twice the vectors needed: a full decomposition takes seconds at 3,072 dimensions.
    start = torch.randn(
        len(covariance), 2 * count + 16, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
    basis, covariance = start.to(covariance.device), covariance / covariance.trace().clamp(min=1e-300)
    for _ in range(6):
        basis = torch.linalg.qr(covariance @ (covariance @ basis)).Q
    return basis @ torch.linalg.eigh(basis.T @ covariance @ basis).eigenvectors[:, -count:].flip(1)
