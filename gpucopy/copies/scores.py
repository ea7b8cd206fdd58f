"""A match score: the distance to the nearest real image, over the local scale.

The local scale is the mean distance to the 4th to 10th nearest images. The score is 0 for an exact copy, and near 1 for
an unrelated image. A blurred or typical sample is close to many real images at once, so the ratio does not take it for
a copy, as a raw distance would. This is Lowe's ratio test (2004), with a denominator that up to three duplicates of
the source leave alone.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpucopy.search import Neighbours

NEIGHBOURS = 10
SCALE_RANKS = slice(3, NEIGHBOURS)
DUPLICATE = 0.15  # a distance that is at most this share of the local scale is between two versions of one image
FARTHEST = 0.85  # above this score the nearest image hardly stands out from the next, so it is no match at all


@dataclass(frozen=True)
class Ranking:
    """Each query's nearest real images in one view. Where they run out, the distance is infinite and the row −1."""

    distances: Tensor  # (m, k)
    sources: Tensor  # (m, k)
    local_scales: Tensor  # (m,)

    @classmethod
    def of(cls, neighbours: Neighbours, usual_scale: float) -> "Ranking":
        # An image with many duplicates would set its own scale, and such images are the first to be memorized.
        found = local_scale(neighbours.distances)
        is_among_duplicates = found <= DUPLICATE * usual_scale
        return cls(*neighbours, found.masked_fill(is_among_duplicates, usual_scale).clamp(min=1e-300))

    @property
    def all_scores(self) -> Tensor:
        return self.distances / self.local_scales[:, None]

    @property
    def scores(self) -> Tensor:
        return self.distances[:, 0] / self.local_scales


def local_scale(distances: Tensor) -> Tensor:
    """Of sorted distances (m, k). With under four neighbours it is the farthest, and with none 0."""
    known = distances.masked_fill(distances.isinf(), torch.nan)
    farthest = known.nan_to_num(0).amax(1)
    mean = known[:, SCALE_RANKS].nanmean(1)
    return torch.where(mean.isnan(), farthest, mean)


def intrinsic_dimension(distances: Tensor) -> float:
    """From sorted distances (m, k) to nearby points; 1 if they cannot tell.

    In D dimensions, ln(d₁₀ / d₄) averages (1/4 + … + 1/9) / D, which is 1 / D. This is Levina and Bickel's (2004)
    estimate without the three nearest, which may be duplicates.
    """
    if distances.shape[1] < NEIGHBOURS:
        return 1.0
    growth = (distances[:, NEIGHBOURS - 1] / distances[:, SCALE_RANKS.start]).log()
    growth = growth[growth.isfinite()]
    return max(1.0, float(1 / growth.mean())) if growth.sum() > 0 else 1.0


def duplicate_score(dimension: float) -> float:
    """The score at or below which features alone show a duplicate, among points of this intrinsic dimension.

    By chance, a score of s or less has a probability of about 6 s^dimension. This keeps that under one in a billion.
    """
    return min(DUPLICATE, (1e-9 / 6) ** (1 / dimension))
