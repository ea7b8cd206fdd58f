"""Screens score every query against a shard in low precision, and propose the rows that their error leaves in doubt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gpucopy.hardware import tiling
from gpucopy.search.margin import Margin, Rounded, RoundedMargin, WorstRow
from gpucopy.search.shortlist import Shortlist
from gpucopy.search.tiles import DenseTile, GroupTile, Tile, padded

Tiles = Iterator[tuple[int, Tile]]  # each with its first row


class Shard(NamedTuple):
    rows: Tensor
    norms: Tensor
    centre: Tensor
    is_offset: bool  # so far from the origin that floating-point products must be centred too

    def part(self, start: int, stop: int, device: torch.device) -> "Shard":
        return self._replace(rows=self.rows[start:stop].to(device), norms=self.norms[start:stop].to(device))

    def centred(self, points: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return (points.to(torch.promote_types(points.dtype, dtype)) - self.centre).to(dtype)


class Job(NamedTuple):
    """Find each query's k nearest rows within its radius or, if k is 0, all of them."""

    queries: Tensor
    radii: Tensor
    k: int

    def part(self, positions: Tensor) -> "Job":
        queries = self.queries.index_select(0, positions.to(self.queries.device))
        return Job(queries.to(positions.device), self.radii[positions], self.k)


class Screen(ABC):
    copies_rows = False  # at their full size

    def __init__(self, shard: Shard, job: Job) -> None:
        self.shard, self.sizes = shard, tiling(shard.rows.device)
        self.width, self.dimensions = shard.rows.shape

    @property
    def block(self) -> int:
        """How many queries to take at once."""
        return self.sizes.scores // padded(min(self.width, self.sizes.slab))

    def arrange(self, job: Job, positions: Tensor) -> Tensor:
        """The order in which to take these queries."""
        return positions

    @abstractmethod
    def propose(self, job: Job) -> Shortlist: ...


class FineScreen(Screen):
    """Its scores are near enough to the truth to bound the k-th distance themselves."""

    def budget(self, width: int, k: int) -> int:
        """A query's candidates in a tile, beyond which screening again, more finely, is cheaper than measuring them."""
        return width // 96 + 4 * k + 8

    @abstractmethod
    def scan(self, queries: Tensor, k: int) -> tuple[Margin, Tiles]: ...

    def propose(self, job: Job) -> Shortlist:
        margin, tiles = self.scan(job.queries, job.k or 1)
        shortlist = Shortlist(margin, job.radii, job.k)
        for start, tile in tiles:
            if job.k:
                shortlist.tighten(tile.lowest(job.k))
            found = tile.below(shortlist.limits(margin), self.budget(tile.width, job.k))
            shortlist.add(found._replace(rows=found.rows + start))
            del tile  # so that the next one can have its memory, which is in the cache
        return shortlist


def slabs(width: int, most: int) -> list[slice]:
    """Equal stretches of at most `most` rows."""
    count = -(-width // most)
    return [slice(width * number // count, width * (number + 1) // count) for number in range(count)]


def round_rows(rows: Tensor, rounding: Callable[[Tensor], Rounded]) -> Rounded:
    """A piece at a time, written in place: nothing else has the size of the shard."""
    whole, step = None, max(1, tiling(rows.device).values // rows.shape[1])
    for start in range(0, len(rows), step):
        piece = rounding(rows[start : start + step])
        whole = whole or Rounded(*(part.new_empty((len(rows), *part.shape[1:])) for part in piece))
        for target, part in zip(whole, piece, strict=True):
            target[start : start + step] = part
    assert whole
    return whole


class Float32Screen(FineScreen):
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

    def pair_scores(self, moved: Tensor, queries: Tensor, rows: Tensor) -> Tensor:
        """The scores of listed pairs only."""
        # This gradient is each listed pair's dot product, and unlike indexing it copies no row.
        dots = torch.ops.aten._embedding_bag_per_sample_weights_backward(moved, self.values, rows, queries, queries, 0)
        return self.squares.take(rows).sub_(dots, alpha=2)


class Float64Screen(Float32Screen):
    """The last resort, which lists every candidate however many there are."""

    dtype = torch.float64

    def __init__(self, shard: Shard, job: Job) -> None:
        super().__init__(shard._replace(is_offset=True), job)

    @property
    def block(self) -> int:
        return super().block // 2

    def budget(self, width: int, k: int) -> int:
        return width


class TensorCoreScreen(FineScreen):
    """A float16 product fused with its reduction, so that scores never reach the GPU's memory."""

    GROUP = 128
    TAGGING = GROUP * 2.0**-23  # the member's number overwrites a score's last bits

    def __init__(self, shard: Shard, job: Job) -> None:
        super().__init__(shard, job)
        low, high = torch.aminmax(shard.rows)
        self.scale = 2.0 ** min(60, 14 - math.frexp(float(high - low))[1])
        rows = round_rows(shard.rows, self._round)
        self.values, self.squares, self.worst = rows.values, rows.norms.square(), WorstRow.of(rows)

    @property
    def block(self) -> int:
        return self.sizes.scores * (self.GROUP // 2) // self.width

    def budget(self, width: int, k: int) -> int:
        return super().budget(width, k) + (k + 2) * self.GROUP

    def _round(self, points: Tensor) -> Rounded:
        from gpucopy.search import kernels

        values, norms, errors = kernels.round_to_half(self.shard.centred(points), self.scale)
        return Rounded(values, norms, errors + 4 * torch.finfo(errors.dtype).eps * (norms + errors))

    def scan(self, queries: Tensor, k: int) -> tuple[Margin, Tiles]:
        from gpucopy.search import kernels

        rounded = self._round(queries)
        minima = kernels.group_minima(rounded.values, self.values, self.squares, -2 / self.scale**2, self.GROUP)
        margin = RoundedMargin(rounded, self.worst, self.dimensions, self.TAGGING)
        return margin, iter([(0, GroupTile(*minima, self.GROUP, self.width))])
