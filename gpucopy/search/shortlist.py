"""What a screen has found for a block of queries, while it goes through a shard tile by tile."""

import torch
from torch import Tensor

from gpucopy.search.margin import DiscountedMargin, Margin
from gpucopy.search.tiles import Candidates


class Shortlist:
    """Holds every row that may lie within its query's radius. In a search for k, the radii shrink as rows are seen."""

    def __init__(self, margin: Margin, radii: Tensor, k: int) -> None:
        self.margin, self.radii, self.k = margin, radii, k
        self._best = radii.new_full((len(radii), k), torch.inf, dtype=margin.dtype)
        self.crowded = torch.zeros_like(radii, dtype=torch.bool)
        self._parts: list[Candidates] = []

    def tighten(self, scores: Tensor, queries: Tensor | slice = slice(None)) -> None:
        """Take in scores of rows that these queries have not seen before."""
        self._best[queries] = torch.cat([self._best[queries], scores], 1).topk(self.k, largest=False, sorted=False)[0]
        self.cap(self._best.amax(1))

    def cap(self, scores: Tensor) -> None:
        """Each query has k rows that score at most this."""
        self.radii = torch.fmin(self.radii, self.margin.radii(scores))

    def limits(self, margin: Margin | DiscountedMargin) -> Tensor:
        """Crowded queries get one that nothing passes."""
        return margin.limits(self.radii).masked_fill_(self.crowded, -torch.inf)

    def add(self, found: Candidates) -> None:
        self.crowded |= found.crowded
        self._parts.append(found)

    def candidates(self) -> Candidates:
        limits = self.limits(self.margin)
        return Candidates.join([part.within(limits) for part in self._parts])._replace(crowded=self.crowded)
