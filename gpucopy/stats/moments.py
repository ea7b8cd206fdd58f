"""Means, covariances and principal components, in bounded memory.

The points may lie on the host or on disk, and go to the device a chunk at a time. `column_sums` and `scatter_matrix`
are sums over rows, so the results for several parts of a set add up to the result for the whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpucopy.distributed.sharded import Sharded, Table
from gpucopy.errors import InputError
from gpucopy.features import magnitude
from gpucopy.hardware import fits_on, inner_products, tiling
from gpucopy.memory import in_batches, retry_smaller
from gpucopy.randomness import seeded

MAX_DIMENSIONS = 16_384  # a covariance matrix then takes 2 GiB
MIN_PRODUCT_ROWS = 2048  # with fewer rows in a chunk, adding its (d, d) product costs as much as computing it
CPU_BAND = 128  # rows of a symmetric product at a time, so that most of its lower half is skipped


def chunks(points: Tensor, device: torch.device, rows: int | None = None) -> Iterator[Tensor]:
    """The points on the device, `rows` at a time; by default as many as suit an element-wise pass."""
    for part in points.split(rows or chunk_rows(points.shape[1], device)):
        yield part.to(device)


def chunk_rows(width: int, device: torch.device) -> int:
    """How many rows of `width` values suit an element-wise pass on the device."""
    return max(1, tiling(device).values // width)


def product_rows(width: int, device: torch.device) -> int:
    """How many rows of `width` values suit a matrix product, which gains from larger chunks on a CPU."""
    return chunk_rows(width, device) * (4 if device.type == "cpu" else 1)


def column_sums(points: Tensor, device: torch.device) -> Tensor:
    """Σ x over the points (n, d), in float64."""
    sums = torch.zeros(points.shape[1], dtype=torch.float64, device=device)
    for part in chunks(points, device):
        sums += part.sum(0, dtype=torch.float64)
    return sums


def scatter_matrix(points: Tensor, centre: Tensor) -> Tensor:
    """Σ (x − centre)(x − centre)ᵀ in float64. Each chunk's product has the type and device of `centre`."""
    dimensions, device = len(centre), centre.device
    upper = centre.new_zeros((dimensions, dimensions), dtype=torch.float64)
    band = CPU_BAND if device.type == "cpu" else dimensions
    if not len(points):
        return upper
    for part in chunks(points, device, max(chunk_rows(dimensions, device), MIN_PRODUCT_ROWS)):
        centred = (part.to(centre.dtype) - centre).T.contiguous()  # (d, rows)
        for start in range(0, dimensions, band):
            upper[start : start + band, start:] += inner_products(centred[start:], centred[start : start + band]).T
    return upper.triu() + upper.triu(1).T


def column_means(table: Sharded, device: torch.device) -> Tensor:
    """(d,), in float64."""
    return table.ranks.sum(retry_smaller(lambda: column_sums(table.own, device))) / len(table)


def mean_and_covariance(table: Sharded, device: torch.device) -> tuple[Tensor, Tensor]:
    """The mean (d,) and the unbiased covariance (d, d) of points (n, d), in float64."""
    own, count, dimensions = table.own, len(table), table.own.shape[1]
    if dimensions > MAX_DIMENSIONS:
        raise InputError(f"features may have up to {MAX_DIMENSIONS:,} dimensions here, not {dimensions:,}")
    mean = column_means(table, device)

    # Products in float32 move a Fréchet distance by only about 1e-7, provided that the covariance is far from
    # singular for want of points, and that no square overflows or underflows.
    largest = max(table.ranks.gather_objects(magnitude(own) if len(own) else 0.0))
    float32_suffices = count >= 8 * dimensions and 1e-12 < largest < 1e12
    centre = mean.to(own.dtype if float32_suffices else torch.float64)
    rounding = mean - centre
    scatter = table.ranks.sum(retry_smaller(lambda: scatter_matrix(own, centre)))
    return mean, (scatter - count * torch.outer(rounding, rounding)) / max(count - 1, 1)


@dataclass(frozen=True)
class Projection:
    """Principal component analysis: x ↦ (x − mean) @ axes. With no `axes`, points are only copied."""

    mean: Tensor  # (d,), on the device that does the work
    axes: Tensor | None  # (d, dimensions)

    @classmethod
    def fit(cls, points: Table, dimensions: int | None, device: torch.device) -> "Projection":
        table = Sharded.of(points)
        width, dtype = table.own.shape[1], table.own.dtype
        if dimensions is None or dimensions >= width:
            return cls(torch.zeros(width, dtype=dtype, device=device), None)
        mean, covariance = mean_and_covariance(table, device)
        axes = table.ranks.first(leading_eigenvectors(covariance, dimensions))  # their signs are arbitrary
        return cls(mean.to(dtype), axes.to(dtype))

    def __call__(self, points: Tensor) -> Tensor:
        """A new tensor (n, dimensions): on the device if it fits there, else on the host."""
        mean, axes, device = self.mean, self.axes, self.mean.device
        width, dtype = (len(mean), points.dtype) if axes is None else (axes.shape[1], axes.dtype)
        home = device if fits_on(device, len(points) * width * dtype.itemsize) else torch.device("cpu")
        projected = torch.empty((len(points), width), dtype=dtype, device=home)
        if axes is None:
            return projected.copy_(points)

        def project(rows: slice) -> tuple[slice, Tensor]:
            centred = points[rows].to(device) - mean
            return rows, inner_products(centred.to(dtype), axes.T)

        for rows, part in in_batches(project, len(points), product_rows(len(mean), device)):
            projected[rows] = part
        return projected


def leading_eigenvectors(covariance: Tensor, count: int) -> Tensor:
    """The `count` eigenvectors with the largest eigenvalues, as columns, largest first."""
    if len(covariance) <= 8 * count:
        return torch.linalg.eigh(covariance).eigenvectors[:, -count:].flip(1)
    # A full decomposition takes seconds at 3,072 dimensions, so use the randomised SVD of Halko et al. (2011), with
    # twice the vectors needed. It runs on the host, so that its random start is the same for every device.
    with seeded(0):
        vectors, _, _ = torch.svd_lowrank(covariance.cpu(), q=2 * count + 16, niter=5)
    return vectors[:, :count].to(covariance.device)
