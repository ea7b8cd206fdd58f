"""The search in a table that is divided among ranks: each searches its own rows, and the results are merged."""

import torch
from torch import Tensor

from gpucopy.distributed.ranks import Ranks
from gpucopy.distributed.sharded import Sharded, Table
from gpucopy.search.index import Index, Neighbours


class ShardedIndex:
    """It gives exactly what an `Index` of the whole table would."""

    def __init__(self, table: Sharded, backend: str, device: torch.device) -> None:
        self.table = table
        self.own = Index(table.own, backend, device)

    def search(self, queries: Table, k: int) -> Neighbours:
        """Collective: the k nearest rows to each query, or all of a smaller table. Every rank asks the same."""
        k = min(k, len(self.table))
        blocks = Sharded.of(queries).blocks()
        parts = [merge_ranks(self._search_own(block, k), self.table.ranks) for block in blocks]
        return Neighbours(*map(torch.cat, zip(*parts, strict=True)))

    def _search_own(self, queries: Tensor, k: int) -> Neighbours:
        nearest = no_neighbours(len(queries), k, self.own.device)
        if held := min(k, len(self.table.own)):
            found = self.own.search(queries, held)
            nearest.distances[:, :held] = found.distances
            nearest.indices[:, :held] = self.table.own_rows[found.indices.cpu()]
        return nearest


def no_neighbours(queries: int, k: int, device: torch.device) -> Neighbours:
    """Places that any real neighbour displaces."""
    distances = torch.full((queries, k), torch.inf, dtype=torch.float64, device=device)
    return Neighbours(distances, torch.zeros_like(distances, dtype=torch.int64))


def merge_ranks(own: Neighbours, ranks: Ranks) -> Neighbours:
    """Collective: the k nearest of all the ranks' neighbours (m, k), with ties to the lower row."""
    k = own.distances.shape[1]
    distances, rows = (ranks.gather(each.T).T for each in own)  # (m, ranks × k)
    rows, by_row = rows.sort(dim=1, stable=True)
    distances, by_distance = distances.gather(1, by_row).sort(dim=1, stable=True)
    return Neighbours(distances[:, :k].contiguous(), rows.gather(1, by_distance[:, :k]))
