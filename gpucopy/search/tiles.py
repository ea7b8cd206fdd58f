"""The approximate scores of a block of queries against a stretch of rows, in the three forms that screens give."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

FAN = 8  # members of a group in a dense tile


class Candidates(NamedTuple):
    """Pairs of a query and a row, sorted by query."""

    queries: Tensor
    rows: Tensor
    scores: Tensor  # NaN where it is not known
    crowded: Tensor  # per query: it has too many candidates to list, and needs a finer screen

    @classmethod
    def join(cls, parts: list["Candidates"]) -> "Candidates":
        """The pairs of them all, of which any may have shown a query to be crowded."""
        queries, rows, scores, crowded = map(torch.cat, zip(*parts, strict=True))
        return cls(queries, rows, scores, crowded.view(len(parts), -1).any(0)).at(queries.argsort(stable=True))

    def within(self, limits: Tensor) -> "Candidates":
        """Less those that are known to score above their query's limit, or whose query is shut out."""
        limits = limits.take(self.queries)
        return self.at((self.scores.nan_to_num(torch.finfo(self.scores.dtype).min) <= limits).nonzero()[:, 0])

    def at(self, pairs: Tensor) -> "Candidates":
        return Candidates(self.queries.take(pairs), self.rows.take(pairs), self.scores.take(pairs), self.crowded)


class Tile(Protocol):
    width: int

    def lowest(self, k: int) -> Tensor:
        """Low scores of k distinct rows for each query, or of every row if there are fewer."""

    def below(self, limits: Tensor, budget: int) -> Candidates:
        """Every pair that scores at most its query's limit, for the queries with about `budget` or fewer."""


def padded(width: int) -> int:
    """The width of a dense tile, which its groups divide. The spare columns score infinity."""
    step = 256 if width > 256 else FAN
    return -(-width // step) * step


def by_query(queries: Tensor, *columns: tuple[Tensor, float]) -> tuple[Tensor, list[Tensor]]:
    """Values of pairs that are sorted by query, as tables with a line for each query that has any.

    Each column comes with the value that fills its short lines.
    """
    present, lines, counts = queries.unique_consecutive(return_inverse=True, return_counts=True)
    slots = torch.arange(len(queries), device=queries.device) - (counts.cumsum(0) - counts).take(lines)
    shape = len(present), int(counts.max()) if len(present) else 0
    return present, [values.new_full(shape, filler).index_put_((lines, slots), values) for values, filler in columns]


class DenseTile:
    """All scores, under up to two levels of group minima: selection starts there, as amin is ten times topk's speed."""

    def __init__(self, scores: Tensor, k: int) -> None:
        self.width, self._scores, self._top = scores.shape[1], scores, scores
        self._levels: list[Tensor] = []  # coarsest first
        while len(self._levels) < 2 and self._top.shape[1] >= 5 * k * FAN:
            # Column c is in group c mod groups: the minimum vectorises, and similar adjacent rows are kept apart.
            self._levels.insert(0, self._top.view(len(scores), FAN, -1))
            self._top = self._levels[0].amin(1)

    def lowest(self, k: int) -> Tensor:
        # The k lowest of 4 k minima are nearly the k lowest of all.
        minima = self._top
        while minima.shape[1] >= 8 * k and minima.shape[1] % 2 == 0:
            minima = torch.minimum(*minima.chunk(2, 1))
        return minima.topk(min(k, minima.shape[1]), largest=False, sorted=False).values

    def below(self, limits: Tensor, budget: int) -> Candidates:
        limits = limits.to(self._top.dtype).clamp(max=torch.finfo(self._top.dtype).max)
        passing, crowded = self._top <= limits[:, None], torch.zeros_like(limits, dtype=torch.bool)
        if self._top.shape[1] > budget:
            crowded = passing.sum(1, dtype=torch.int32) > budget
            passing.masked_fill_(crowded[:, None], False)
        queries, rows = passing.nonzero(as_tuple=True)
        for level in self._levels:
            pairs, members = (level[queries, :, rows] <= limits.take(queries)[:, None]).nonzero(as_tuple=True)
            queries, rows = queries.take(pairs), rows.take(pairs).add_(members, alpha=level.shape[2])
            if len(queries) > budget and (over := queries.bincount(minlength=len(limits)) > budget).any():
                crowded, kept = crowded | over, ~over[queries]
                queries, rows = queries[kept], rows[kept]
        return Candidates(queries, rows, self._scores.take(rows.add(queries, alpha=self.width)), crowded)


class GroupTile:
    """Each group's two lowest scores, from the fused kernel. The lowest holds its member's number in its last bits."""

    def __init__(self, first: Tensor, second: Tensor, size: int, width: int) -> None:
        self._first, self._second, self._size, self.width = first, second, size, width

    def lowest(self, k: int) -> Tensor:
        return self._first.topk(k, largest=False, sorted=False).values

    def below(self, limits: Tensor, budget: int) -> Candidates:
        limits, stride = limits.float(), self._first.shape[1]
        queries, groups = (self._first <= limits[:, None]).nonzero(as_tuple=True)
        first, several = self._first[queries, groups], self._second[queries, groups] <= limits[queries]
        crowded = torch.zeros_like(limits, dtype=torch.int64).index_add_(0, queries, 1 + several * self._size) > budget
        members = torch.arange(self._size, device=queries.device)
        is_first = members == (first.view(torch.int32) & (self._size - 1))[:, None]
        # Where a group's second score passes too, any member may.
        listed = (is_first | several[:, None]) & ~crowded[queries, None]
        listed &= members < (self.width - groups[:, None] - 1) // stride + 1
        pairs, members = listed.nonzero(as_tuple=True)
        scores = torch.where(is_first[pairs, members], first[pairs], torch.nan)
        return Candidates(queries[pairs], members * stride + groups[pairs], scores, crowded)


class RankedTile:
    """The lowest few scores in rising order, as another library's search returns them."""

    def __init__(self, scores: Tensor, rows: Tensor, width: int) -> None:
        self._scores, self._rows, self.width = scores, rows, width

    def lowest(self, k: int) -> Tensor:
        return self._scores[:, :k]

    def below(self, limits: Tensor, budget: int) -> Candidates:
        passing = self._scores <= limits[:, None]
        crowded = passing[:, -1] & (self._scores.shape[1] < self.width)
        queries, ranks = (passing & ~crowded[:, None]).nonzero(as_tuple=True)
        return Candidates(queries, self._rows[queries, ranks], self._scores[queries, ranks], crowded)
