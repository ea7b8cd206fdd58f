"""A filter scores queries against a shard in low precision, and measures the rows that its error leaves in doubt."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gpucopy.features import split_evenly
from gpucopy.hardware import Tiling
from gpucopy.search.bounds import ErrorBound
from gpucopy.search.distances import pair_distances
from gpucopy.search.records import Members, Queries, Ranking, Shard
from gpucopy.search.tiles import Candidates, DenseTile, Tile, padded_width

Tiles = Iterator[tuple[int, Tile]]  # each with its first row


class Filter(ABC):
    """One shard, prepared for searching."""

    copies_rows = False  # at about their full size, so that it is kept only for a database of one shard
    may_be_kept = True  # between searches

    def __init__(self, shard: Shard, sizes: Tiling) -> None:
        self.shard = shard
        self.sizes = sizes
        self.row_count, self.dimensions = shard.rows.shape

    @property
    def queries_at_once(self) -> int:
        return self.sizes.scores // padded_width(min(self.row_count, self.sizes.tile_rows))

    @abstractmethod
    def nearest(self, queries: Queries) -> Ranking: ...

    @abstractmethod
    def members(self, queries: Queries) -> Members: ...


class TiledFilter(Filter):
    """Collects candidates tile by tile, and measures them at the end."""

    @abstractmethod
    def score(self, points: Tensor, k: int) -> tuple[ErrorBound, Tiles]:
        """The scores of query points (m, d) against every row, and the bound of their error."""

    def budget(self, width: int, k: int) -> int:
        """A query's candidates in a tile, beyond which a more precise filter is cheaper than measuring them."""
        return width // 96 + 4 * k + 8

    def propose(self, queries: Queries) -> tuple[Candidates, ErrorBound]:
        """Every row that may lie within its query's radius. In a search for k, the radii shrink as rows are seen."""
        k = queries.k
        bound, tiles = self.score(queries.points, k or 1)
        limits = bound.limits(queries.radii)
        best_scores = limits.new_full((len(limits), k), torch.inf, dtype=bound.dtype)
        parts = []
        for first_row, tile in tiles:
            if k:
                seen = torch.cat([best_scores, tile.lowest(k)], 1)
                best_scores = seen.topk(k, largest=False, sorted=False).values
                radii_of_k_rows = bound.radii(best_scores.amax(1))
                limits = torch.fmin(limits, bound.limits(radii_of_k_rows))
            found = tile.below(limits, self.budget(tile.width, k))
            limits.masked_fill_(found.overflowed, -torch.inf)
            parts.append(found._replace(rows=found.rows + first_row))
            del tile  # so that the next one can have its memory, which is in the cache
        if len(parts) == 1:
            return parts[0], bound
        return Candidates.join([part.within(limits) for part in parts]), bound

    def nearest(self, queries: Queries) -> Ranking:
        candidates, _ = self.propose(queries)
        distances = pair_distances(queries.points, self.shard.rows, candidates.queries, candidates.rows)
        return _rank(candidates, distances)

    def members(self, queries: Queries) -> Members:
        (balls, rows, scores, overflowed), bound = self.propose(queries)
        is_inside = scores <= bound.limits(queries.radii, side=-1)[balls]
        doubtful = (~is_inside).nonzero()[:, 0]
        distances = pair_distances(queries.points, self.shard.rows, balls[doubtful], rows[doubtful])
        is_inside[doubtful] = distances <= queries.radii[balls[doubtful]]
        return Members(balls[is_inside], rows[is_inside], overflowed)


def _rank(candidates: Candidates, distances: Tensor) -> Ranking:
    """Lay measured pairs out as tables, with a line in the order of the rows for each query that has any."""
    found, lines, counts = candidates.queries.unique_consecutive(return_inverse=True, return_counts=True)
    first_pairs = counts.cumsum(0) - counts
    places = torch.arange(len(lines), device=lines.device) - first_pairs.take(lines)
    shape = len(found), int(counts.max()) if len(found) else 0
    distance_table = distances.new_full(shape, torch.inf).index_put_((lines, places), distances)
    row_table = candidates.rows.new_zeros(shape).index_put_((lines, places), candidates.rows)
    row_table, order = row_table.sort(1)
    return Ranking(found, distance_table.gather(1, order), row_table, candidates.overflowed)


class Float32Filter(TiledFilter):
    """score = ‖x‖² − 2 q·x, by a matrix product. Most data is used where it lies, without a copy."""

    dtype = torch.float32

    def __init__(self, shard: Shard, sizes: Tiling) -> None:
        super().__init__(shard, sizes)
        self.values = self.convert(shard.rows)  # (n, d)
        self.copies_rows = self.values is not shard.rows
        norms = vector_norm(self.values, dim=1) if self.copies_rows else shard.norms
        self.squares = norms.square()

    def convert(self, points: Tensor) -> Tensor:
        return self.shard.centred(points, self.dtype) if self.shard.needs_centring else points.to(self.dtype)

    def score(self, points: Tensor, k: int) -> tuple[ErrorBound, Tiles]:
        points = self.convert(points)
        bound = ErrorBound(vector_norm(points, dim=1), self.dimensions)
        tile_rows = max(self.sizes.tile_rows, self.sizes.scores // len(points))
        return bound, ((rows.start, self._tile(points, rows, k)) for rows in split_evenly(self.row_count, tile_rows))

    def _tile(self, points: Tensor, rows: slice, k: int) -> Tile:
        values, squares = self.values[rows], self.squares[rows]
        scores = points.new_empty((len(points), padded_width(len(values))))
        scores[:, len(values) :] = torch.inf
        if len(points) <= 32:  # BLAS is twice as fast with the long side first
            scores[:, : len(values)] = torch.addmm(squares[:, None], values, points.T, alpha=-2).T
        else:
            torch.addmm(squares, points, values.T, alpha=-2, out=scores[:, : len(values)])
        return DenseTile(scores, k)


class Float64Filter(Float32Filter):
    """The last resort, which lists every candidate however many there are."""

    dtype = torch.float64

    def convert(self, points: Tensor) -> Tensor:
        return self.shard.centred(points, self.dtype)

    @property
    def queries_at_once(self) -> int:
        return super().queries_at_once // 2

    def budget(self, width: int, k: int) -> int:
        return width
