"""The error bound that makes a low-precision search exact. docs/search.md has the proof, whose steps are cited here.

A filter rounds queries q and rows x to q̂ and x̂, and gives each pair the score ‖x̂‖² − 2 q̂·x̂. A bound translates
between those scores and true distances, for one block of m queries. Radii, limits and norms are float64 (m,).
"""

from typing import NamedTuple

import torch
from torch import Tensor


class ErrorBound:
    """For points that were only centred, and whose products were summed in the dtype of `query_norms`."""

    def __init__(self, query_norms: Tensor, dimensions: int, extra_noise: float = 0.0) -> None:
        self.dtype = query_norms.dtype
        number = torch.finfo(self.dtype)
        # ν is twice the relative error of centring and then summing d products (Higham 2002, section 3.1).
        self.noise = (dimensions + 32) * number.eps + extra_noise
        self.underflow = 64 * dimensions * number.tiny
        self.norms = query_norms.double()
        self.squares = self.norms.square()

    def limits(self, radii: Tensor, side: int = 1) -> Tensor:
        """R² − ‖q̂‖² ± ν (2‖q̂‖ + R)², from step 3.

        With side=1, no row within its query's radius scores above this. With side=-1, every row outside does.
        """
        exact_scores = radii.square() - self.squares
        magnitudes = radii.add(self.norms, alpha=2).square_()
        return exact_scores.add_(magnitudes, alpha=side * self.noise).add_(side * self.underflow)

    def radii(self, scores: Tensor) -> Tensor:
        """No row that scores at most this is farther from its query (step 4).

        With (2‖q̂‖ + R)² ≤ 8‖q̂‖² + 2R², the lower limit gives R² ≤ (score + (1 + 8ν) ‖q̂‖²) / (1 − 2ν).
        """
        numerators = scores.double().add(self.squares, alpha=1 + 8 * self.noise).add_(self.underflow)
        return numerators.div_(max(0.0, 1 - 2 * self.noise)).sqrt_()


class Rounded(NamedTuple):
    values: Tensor  # (count, d)
    norms: Tensor  # (count,): ‖x̂‖
    errors: Tensor  # (count,): ‖x − x̂‖


class LargestError(NamedTuple):
    """Over a shard's rows."""

    absolute: Tensor  # of ‖x − x̂‖
    relative: Tensor  # of ‖x − x̂‖ / ‖x‖

    @classmethod
    def of(cls, rows: Rounded) -> "LargestError":
        errors = rows.errors.double()
        least_true_norms = (rows.norms.double() - errors).clamp(min=1e-300)
        return cls(errors.amax(), (errors / least_true_norms).amax())


class RoundingBound(ErrorBound):
    """For points that were rounded too. That moves a distance by at most ‖q − q̂‖ + ‖x − x̂‖ (step 1)."""

    def __init__(self, queries: Rounded, row_error: LargestError, dimensions: int, extra_noise: float) -> None:
        super().__init__(queries.norms, dimensions, extra_noise)
        self._query_errors = queries.errors.double()
        self._row_error = row_error

    def _rounding(self, radii: Tensor) -> Tensor:
        # A row within the radius has about the query's norm, so far outliers do not loosen the bound.
        largest_row_norms = self.norms + self._query_errors + radii
        row_errors = torch.fmin(self._row_error.absolute, self._row_error.relative * largest_row_norms)
        return (1 + self.noise) * (self._query_errors + row_errors)

    def limits(self, radii: Tensor, side: int = 1) -> Tensor:
        rounded_radii = radii.add(self._rounding(radii), alpha=side).clamp_(min=0)
        return super().limits(rounded_radii, side)

    def radii(self, scores: Tensor) -> Tensor:
        rounded_radii = super().radii(scores)
        return rounded_radii + self._rounding(rounded_radii)
