"""The error bound that makes a low-precision search exact. docs/search.md has the proof.

A screen rounds queries q and rows x to q̂ and x̂, and scores ‖x̂‖² − 2 q̂·x̂. A margin translates between those
scores and true distances, for one block of queries.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Rounded(NamedTuple):
    values: Tensor
    norms: Tensor  # ‖x̂‖
    errors: Tensor  # ‖x − x̂‖


class Margin:
    """For points that were only centred and summed in `dtype`. `norms` are the queries'."""

    def __init__(self, norms: Tensor, dimensions: int, extra_noise: float = 0.0) -> None:
        self.dtype = norms.dtype
        self.noise, self.underflow = _noise(dimensions, self.dtype) + extra_noise, _underflow(dimensions, self.dtype)
        self.norms = norms.double()
        self.squares = self.norms.square()

    def limits(self, radii: Tensor, side: int = 1) -> Tensor:
        """No row within its query's radius scores above this. With side=-1: no row outside scores at or below."""
        arithmetic = radii.add(self.norms, alpha=2).square_()
        return radii.square().sub_(self.squares).add_(arithmetic, alpha=side * self.noise).add_(side * self.underflow)

    def radii(self, scores: Tensor) -> Tensor:
        """No row that scores at most this is farther from its query."""
        squares = scores.double().add(self.squares, alpha=1 + 8 * self.noise).add_(self.underflow)
        return squares.div_(max(0.0, 1 - 2 * self.noise)).sqrt_()


class RoundedMargin(Margin):
    """Rounding moves a distance by at most ‖q − q̂‖ + ‖x − x̂‖, and both were measured."""

    def __init__(self, queries: Rounded, worst: "WorstRow", dimensions: int, extra_noise: float) -> None:
        super().__init__(queries.norms, dimensions, extra_noise)
        self._errors, self._worst = queries.errors.double(), worst

    def _rounding(self, radii: Tensor) -> Tensor:
        # A row near the query has about its norm, so far outliers do not loosen the bound.
        row_errors = torch.fmin(self._worst.error, self._worst.relative_error * (self.norms + self._errors + radii))
        return (1 + self.noise) * (self._errors + row_errors)

    def limits(self, radii: Tensor, side: int = 1) -> Tensor:
        return super().limits(radii.add(self._rounding(radii), alpha=side).clamp_(min=0), side)

    def radii(self, scores: Tensor) -> Tensor:
        between_rounded = super().radii(scores)
        return between_rounded + self._rounding(between_rounded)


class WorstRow(NamedTuple):
    error: Tensor
    relative_error: Tensor

    @classmethod
    def of(cls, rows: Rounded) -> "WorstRow":
        norms, errors = rows.norms.double(), rows.errors.double()
        return cls(errors.amax(), (errors / (norms - errors).clamp(min=1e-300)).amax())


def _noise(dimensions: int, dtype: torch.dtype) -> float:
    """Twice the relative error of centring and then summing d products."""
    return (dimensions + 32) * torch.finfo(dtype).eps


def _underflow(dimensions: int, dtype: torch.dtype) -> float:
    return 64 * dimensions * torch.finfo(dtype).tiny
