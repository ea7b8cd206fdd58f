"""A tile is the approximate scores of m queries against a range of rows. Filters give them in three forms."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

GROUP_SIZE = 8  # in a dense tile


class Candidates(NamedTuple):
    """Pairs of a query and a row, sorted by query."""

    queries: Tensor  # (pairs,)
    rows: Tensor  # (pairs,)
    scores: Tensor  # (pairs,); NaN where it is not known
    overflowed: Tensor  # bool (m,): these queries have too many candidates to list

    @classmethod
    def join(cls, parts: list["Candidates"]) -> "Candidates":
        """The pairs of several tiles. A query has overflowed if it did so in any of them."""
        queries, rows, scores, overflowed = map(torch.cat, zip(*parts, strict=True))
        joined = cls(queries, rows, scores, overflowed.view(len(parts), -1).any(0))
        return joined.select(queries.argsort(stable=True))

    def within(self, limits: Tensor) -> "Candidates":
        """Without the pairs that are known to score above their query's limit. A limit of −∞ drops them all."""
        lowest_possible = self.scores.nan_to_num(torch.finfo(self.scores.dtype).min)
        return self.select((lowest_possible <= limits.take(self.queries)).nonzero()[:, 0])

    def select(self, pairs: Tensor) -> "Candidates":
        return Candidates(self.queries.take(pairs), self.rows.take(pairs), self.scores.take(pairs), self.overflowed)


class Tile(Protocol):
    width: int  # its number of rows

    def lowest(self, k: int) -> Tensor:
        """(m, k): low scores of k distinct rows for each query, or of every row if there are fewer."""

    def below(self, limits: Tensor, budget: int) -> Candidates:
        """Every pair that scores at most its query's limit. A query with more than about `budget` overflows."""


def padded_width(width: int) -> int:
    """The width of a dense tile, which its groups must divide. The extra columns score infinity."""
    multiple = 256 if width > 256 else GROUP_SIZE
    return width + -width % multiple


class DenseTile:
    """All scores (m, width), under up to two levels of group minima, as in a tournament tree.

    Selection starts from the minima, because `amin` is ten times as fast as `topk`.
    """

    def __init__(self, scores: Tensor, k: int) -> None:
        self.width = scores.shape[1]
        self._scores = scores
        self._minima = scores  # (m, groups) of the coarsest level
        self._levels: list[Tensor] = []  # each (m, GROUP_SIZE, groups), coarsest first
        while len(self._levels) < 2 and self._minima.shape[1] >= 5 * k * GROUP_SIZE:
            # Column c is in group c mod groups: the minimum vectorises, and similar adjacent rows are kept apart.
            self._levels.insert(0, self._minima.view(len(scores), GROUP_SIZE, -1))
            self._minima = self._levels[0].amin(1)

    def lowest(self, k: int) -> Tensor:
        # The k lowest of 4 k minima are nearly the k lowest of all.
        minima = self._minima
        while minima.shape[1] >= 8 * k and minima.shape[1] % 2 == 0:
            minima = torch.minimum(*minima.chunk(2, 1))
        return minima.topk(min(k, minima.shape[1]), largest=False, sorted=False).values

    def below(self, limits: Tensor, budget: int) -> Candidates:
        dtype = self._scores.dtype
        limits = limits.to(dtype).clamp(max=torch.finfo(dtype).max)  # finite, so that the padding never passes
        passes = self._minima <= limits[:, None]
        overflowed = torch.zeros_like(limits, dtype=torch.bool)
        if passes.shape[1] > budget:
            overflowed = passes.sum(1, dtype=torch.int32) > budget
            passes.masked_fill_(overflowed[:, None], False)

        # Descend from the groups that pass to their members that pass, until the columns are single rows.
        queries, columns = passes.nonzero(as_tuple=True)
        for level in self._levels:
            member_passes = level[queries, :, columns] <= limits.take(queries)[:, None]  # (pairs, GROUP_SIZE)
            pairs, members = member_passes.nonzero(as_tuple=True)
            queries = queries.take(pairs)
            columns = columns.take(pairs).add_(members, alpha=level.shape[2])
            if len(queries) > budget:
                is_over_budget = queries.bincount(minlength=len(limits)) > budget
                if is_over_budget.any():
                    overflowed |= is_over_budget
                    kept = ~is_over_budget[queries]
                    queries, columns = queries[kept], columns[kept]
        scores = self._scores.take(columns.add(queries, alpha=self.width))
        return Candidates(queries, columns, scores, overflowed)


class GroupTile:
    """Each group's two lowest scores, both (m, groups), as `kernels.cuda.search.group_minima` describes them."""

    def __init__(self, lowest: Tensor, second: Tensor, group_size: int, width: int) -> None:
        self.width = width
        self._lowest = lowest
        self._second = second
        self._group_size = group_size

    def lowest(self, k: int) -> Tensor:
        return self._lowest.topk(k, largest=False, sorted=False).values

    def below(self, limits: Tensor, budget: int) -> Candidates:
        limits = limits.float()
        group_count = self._lowest.shape[1]
        queries, groups = (self._lowest <= limits[:, None]).nonzero(as_tuple=True)  # both (passing,)
        lowest = self._lowest[queries, groups]
        second_passes = self._second[queries, groups] <= limits[queries]  # then any member of the group may

        counts = torch.zeros_like(limits, dtype=torch.int64)
        counts.index_add_(0, queries, 1 + second_passes * self._group_size)
        overflowed = counts > budget

        every_member = torch.arange(self._group_size, device=queries.device)
        lowest_member = lowest.view(torch.int32) & (self._group_size - 1)  # from the score's last bits
        last_member = (self.width - 1 - groups) // group_count
        is_lowest = every_member == lowest_member[:, None]  # (passing, group size)
        is_listed = is_lowest | second_passes[:, None]
        is_listed &= every_member <= last_member[:, None]
        is_listed &= ~overflowed[queries, None]

        pairs, members = is_listed.nonzero(as_tuple=True)
        scores = torch.where(is_lowest[pairs, members], lowest[pairs], torch.nan)
        return Candidates(queries[pairs], members * group_count + groups[pairs], scores, overflowed)


class RankedTile:
    """The lowest few scores in rising order and their rows, both (m, ranks), as another library returns them."""

    def __init__(self, scores: Tensor, rows: Tensor, width: int) -> None:
        self.width = width
        self._scores = scores
        self._rows = rows

    def lowest(self, k: int) -> Tensor:
        return self._scores[:, :k]

    def below(self, limits: Tensor, budget: int) -> Candidates:
        passes = self._scores <= limits[:, None]
        some_are_unranked = self._scores.shape[1] < self.width
        overflowed = passes[:, -1] & some_are_unranked  # if the last rank passes, so may the rows beyond it
        queries, ranks = (passes & ~overflowed[:, None]).nonzero(as_tuple=True)
        return Candidates(queries, self._rows[queries, ranks], self._scores[queries, ranks], overflowed)
