"""Screens score every query against a shard in low precision, and measure the rows that their error leaves in doubt."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gpucopy.features import slabs
from gpucopy.hardware import tiling
from gpucopy.search.job import Job, Members, Ranking, Shard
from gpucopy.search.margin import Margin
from gpucopy.search.measure import pair_distances
from gpucopy.search.tiles import Candidates, DenseTile, Tile, by_query, padded

Tiles = Iterator[tuple[int, Tile]]  # each with its first row


class Screen(ABC):
    copies_rows = False  # at about their full size

    def __init__(self, shard: Shard, job: Job) -> None:
        self.shard, self.sizes = shard, tiling(shard.rows.device)
        self.width, self.dimensions = shard.rows.shape

    @property
    def block(self) -> int:
        """How many queries to take at once."""
        return self.sizes.scores // padded(min(self.width, self.sizes.slab))

    @abstractmethod
    def nearest(self, job: Job) -> Ranking: ...

    @abstractmethod
    def members(self, job: Job) -> Members: ...


class TiledScreen(Screen):
    """Goes through a shard tile by tile, and at the end measures the pairs that are still in doubt."""

    def budget(self, width: int, k: int) -> int:
        """A query's candidates in a tile, beyond which screening again, more finely, is cheaper than measuring them."""
        return width // 96 + 4 * k + 8

    @abstractmethod
    def scan(self, queries: Tensor, k: int) -> tuple[Margin, Tiles]: ...

    def propose(self, job: Job) -> tuple[Candidates, Margin]:
        """Every row that may lie within its query's radius. In a search for k, the radii shrink as rows are seen."""
        margin, tiles = self.scan(job.queries, job.k or 1)
        best = job.radii.new_full((len(job.radii), job.k), torch.inf, dtype=margin.dtype)
        limits, parts = margin.limits(job.radii), []
        for start, tile in tiles:
            if job.k:
                best = torch.cat([best, tile.lowest(job.k)], 1).topk(job.k, largest=False, sorted=False).values
                limits = torch.fmin(limits, margin.limits(margin.radii(best.amax(1))))
            found = tile.below(limits, self.budget(tile.width, job.k))
            limits.masked_fill_(found.crowded, -torch.inf)
            parts.append(found._replace(rows=found.rows + start))
            del tile  # so that the next one can have its memory, which is in the cache
        return parts[0] if len(parts) == 1 else Candidates.join([part.within(limits) for part in parts]), margin

    def nearest(self, job: Job) -> Ranking:
        queries, rows, _, crowded = self.propose(job)[0]
        distances = pair_distances(job.queries, self.shard.rows, queries, rows)
        present, (distances, rows) = by_query(queries, (distances, torch.inf), (rows, 0))
        rows, rising = rows.sort(1)
        return Ranking(present, distances.gather(1, rising), rows, crowded)

    def members(self, job: Job) -> Members:
        (balls, rows, scores, crowded), margin = self.propose(job)
        inside = scores <= margin.limits(job.radii, side=-1)[balls]
        doubtful = (~inside).nonzero()[:, 0]
        distances = pair_distances(job.queries, self.shard.rows, balls[doubtful], rows[doubtful])
        inside[doubtful] = distances <= job.radii[balls[doubtful]]
        return Members(balls[inside], rows[inside], crowded)


class Float32Screen(TiledScreen):
    """Most data is used where it lies, so that a search for a few queries reads it only once more."""

    dtype = torch.float32

    def __init__(self, shard: Shard, job: Job) -> None:
        super().__init__(shard, job)
        self.values = self._moved(shard.rows)
        self.copies_rows = self.values is not shard.rows
        self.squares = (vector_norm(self.values, dim=1) if self.copies_rows else shard.norms).square()

    def _moved(self, points: Tensor) -> Tensor:
        return self.shard.centred(points, self.dtype) if self.shard.is_offset else points.to(self.dtype)

    def prepare(self, queries: Tensor) -> tuple[Tensor, Margin]:
        moved = self._moved(queries)
        return moved, Margin(vector_norm(moved, dim=1), self.dimensions)

    def scan(self, queries: Tensor, k: int) -> tuple[Margin, Tiles]:
        moved, margin = self.prepare(queries)
        stretches = slabs(self.width, max(self.sizes.slab, self.sizes.scores // len(queries)))
        return margin, ((rows.start, self._tile(moved, rows, k)) for rows in stretches)

    def _tile(self, moved: Tensor, rows: slice, k: int) -> Tile:
        values, squares = self.values[rows], self.squares[rows]
        scores = moved.new_empty((len(moved), padded(len(values))))
        scores[:, len(values) :] = torch.inf
        if len(moved) <= 32:  # BLAS is twice as fast with the long side first
            scores[:, : len(values)] = torch.addmm(squares[:, None], values, moved.T, alpha=-2).T
        else:
            torch.addmm(squares, moved, values.T, alpha=-2, out=scores[:, : len(values)])
        return DenseTile(scores, k)


class Float64Screen(Float32Screen):
    """The last resort, which lists every candidate however many there are."""

    dtype = torch.float64

    def _moved(self, points: Tensor) -> Tensor:
        return self.shard.centred(points, self.dtype)

    @property
    def block(self) -> int:
        return super().block // 2

    def budget(self, width: int, k: int) -> int:
        return width
