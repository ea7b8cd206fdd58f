"""The Fréchet distance between Gaussians fitted to two sets of features (Heusel et al. 2017, arXiv:1706.08500):

‖μ₁ − μ₂‖² + tr Σ₁ + tr Σ₂ − 2 tr (Σ₁Σ₂)^½
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpucopy.distributed.sharded import Sharded, Table
from gpucopy.stats.moments import mean_and_covariance

# FID's authors ask for at least 10,000 images, with features of 2,048 dimensions.
IMAGES_PER_DIMENSION = 10_000 / 2048


class Gaussian(NamedTuple):
    mean: Tensor  # float64 (d,)
    root: Tensor  # float64 (d, r): the covariance is root @ root.T

    @classmethod
    def fit(cls, points: Table, device: torch.device) -> "Gaussian":
        table = Sharded.of(points)
        count, dimensions = len(table), table.own.shape[1]
        if count <= dimensions:
            # The centred points are themselves a root, and a smaller one than the covariance would give.
            whole = table.whole().to(device, torch.float64)
            mean = whole.mean(0)
            return cls(mean, (whole - mean).T / math.sqrt(count - 1))
        mean, covariance = mean_and_covariance(table, device)
        root, is_singular = torch.linalg.cholesky_ex(covariance)
        if is_singular:
            eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
            root = eigenvectors * _square_roots(eigenvalues)
        return cls(mean, root)

    def distance(self, other: "Gaussian") -> float:
        # tr (Σ₁Σ₂)^½ is the sum of the singular values of R₁ᵀR₂, which cannot be complex as a matrix root can.
        cross = self.root.T @ other.root
        gram = cross @ cross.T if cross.shape[0] <= cross.shape[1] else cross.T @ cross
        trace_of_root = _square_roots(torch.linalg.eigvalsh(gram)).sum()
        shift = (self.mean - other.mean).square().sum()
        traces = self.root.square().sum() + other.root.square().sum()
        return max(0.0, float(shift + traces - 2 * trace_of_root))


def _square_roots(eigenvalues: Tensor) -> Tensor:
    """Of eigenvalues in rising order. Those that are only rounding error give 0, as a root would magnify them."""
    rounding = eigenvalues[-1].abs() * torch.finfo(eigenvalues.dtype).eps
    return eigenvalues.where(eigenvalues > rounding, 0).sqrt()


def frechet_name(backbone: str | None) -> str:
    """What to call the distance in text. Distances from different backbones cannot be compared."""
    if backbone == "inception":
        return "FID"
    return f"Fréchet distance ({backbone or 'given features'})"


def frechet_warning(samples: int, real: int, dimensions: int) -> str | None:
    """A sentence for the user if either set is too small for its covariance to be estimated well, else None."""
    needed = math.ceil(IMAGES_PER_DIMENSION * dimensions)
    if min(samples, real) >= needed:
        return None
    return (
        f"The Fréchet distance is too high on sets this small: features of {dimensions:,} dimensions need about "
        f"{needed:,} images in each set, and there are {samples:,} samples and {real:,} real images. "
        "Compare it only with distances from sets of the same sizes."
    )
