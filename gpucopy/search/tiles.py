"""The approximate scores of a block of queries against one shard, in the three forms that screens give them."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Candidates(NamedTuple):
    rows: Tensor
    columns: Tensor
    scores: Tensor
    crowded: Tensor  # per query: it has too many candidates to list, and needs a finer screen


class Tile(Protocol):
    def take_best(self, k: int) -> tuple[Tensor, Tensor]:
        """The scores and columns of k distinct, promising rows per query. `below` leaves them out."""

    def below(self, limits: Tensor, budget: int) -> Candidates:
        """Every pair that scores at most its query's limit, for the queries with about `budget` or fewer."""


class DenseTile:
    """All scores. Selection reads only the minima of groups of columns, as topk is ten times slower than amin."""

    def __init__(self, scores: Tensor, k: int) -> None:
        size = next(size for size in (32, 16, 8, 4, 2, 1) if size == 1 or 16 * k * size <= scores.shape[1])
        # Column c is in group c mod groups: the minimum vectorises, and similar adjacent rows are kept apart.
        self.scores = scores.view(len(scores), size, -1)
        self.minima = self.scores.amin(1) if size > 1 else scores

    def take_best(self, k: int) -> tuple[Tensor, Tensor]:
        queries, size, groups = self.scores.shape
        best = self.minima.topk(k, largest=False, sorted=False).indices
        scores, members = self.scores.gather(2, best[:, None].expand(-1, size, -1)).min(1)
        columns = members * groups + best
        self.scores.view(queries, -1).scatter_(1, columns, torch.inf)
        return scores, columns

    def below(self, limits: Tensor, budget: int) -> Candidates:
        limits = limits.to(self.scores.dtype)[:, None]
        open_groups = self.minima <= limits
        crowded = open_groups.sum(1, dtype=torch.int32) > budget
        rows, groups = (open_groups & ~crowded[:, None]).nonzero(as_tuple=True)
        scores = self.scores[rows, :, groups]
        pairs, members = (scores <= limits[rows]).nonzero(as_tuple=True)
        columns = members * self.scores.shape[2] + groups[pairs]
        return Candidates(rows[pairs], columns, scores[pairs, members], crowded)


class GroupTile:
    """Each group's two lowest scores, from the fused kernel. The lowest holds its member's number in its last bits."""

    def __init__(self, lowest: Tensor, second: Tensor, size: int, width: int) -> None:
        self.lowest, self.second, self.size, self.width = lowest, second, size, width
        self.taken: Tensor | None = None

    def _columns(self, scores: Tensor, groups: Tensor) -> Tensor:
        return (scores.view(torch.int32) & (self.size - 1)) * self.lowest.shape[1] + groups

    def take_best(self, k: int) -> tuple[Tensor, Tensor]:
        scores, self.taken = self.lowest.topk(k, largest=False, sorted=False)
        return scores, self._columns(scores, self.taken)

    def below(self, limits: Tensor, budget: int) -> Candidates:
        limits = limits.float()[:, None]
        single, several = self.lowest <= limits, self.second <= limits
        if self.taken is not None:
            single.scatter_(1, self.taken, False)
        rows, groups = (single | several).nonzero(as_tuple=True)
        single, several, lowest = single[rows, groups], several[rows, groups], self.lowest[rows, groups]
        cost = torch.zeros_like(limits[:, 0], dtype=torch.int64).index_add_(0, rows, 1 + several * self.size)
        crowded = cost > budget
        members = torch.arange(self.size, device=rows.device)
        # Where a group's second score passes too, any member may: all are listed, as if right at the limit.
        is_lowest = members == (lowest.view(torch.int32) & (self.size - 1))[:, None]
        listed = torch.where(is_lowest, single[:, None], several[:, None]) & ~crowded[rows, None]
        listed &= members < (self.width - groups[:, None] - 1) // self.lowest.shape[1] + 1
        pairs, members = listed.nonzero(as_tuple=True)
        scores = torch.where(is_lowest[pairs, members], lowest[pairs], limits[rows[pairs], 0])
        return Candidates(rows[pairs], members * self.lowest.shape[1] + groups[pairs], scores, crowded)


class RankedTile:
    """The lowest few scores in rising order, as another library's search returns them."""

    def __init__(self, scores: Tensor, columns: Tensor, width: int) -> None:
        self.scores, self.columns, self.complete = scores, columns, scores.shape[1] == width
        self.taken = 0

    def take_best(self, k: int) -> tuple[Tensor, Tensor]:
        self.taken = k
        return self.scores[:, :k], self.columns[:, :k]

    def below(self, limits: Tensor, budget: int) -> Candidates:
        passing = self.scores <= limits[:, None]
        crowded = passing[:, -1] & (not self.complete)
        passing[:, : self.taken] = False
        rows, ranks = (passing & ~crowded[:, None]).nonzero(as_tuple=True)
        return Candidates(rows, self.columns[rows, ranks], self.scores[rows, ranks], crowded)
