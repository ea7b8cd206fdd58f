"""The part that every back end shares: go through shards and ever finer screens, and keep the nearest rows."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from gpucopy import distributed
from gpucopy.errors import InputError
from gpucopy.features import Features, as_features, check_finite, magnitude, place_sets, slabs
from gpucopy.hardware import Device, exact_math, tiling
from gpucopy.search import int8
from gpucopy.search.backends import check_backend, choose_screens, is_one_call
from gpucopy.search.job import FLOAT32_MAGNITUDE, Job, Shard
from gpucopy.search.screens import Float64Screen, Screen


class Neighbours(NamedTuple):
    distances: Tensor
    indices: Tensor


# Takes a screen, its first row, a block of queries and their positions. Says which of them need a finer screen.
Settle = Callable[[Screen, int, Job, Tensor], Tensor]


class Index:
    """A database of checked features, prepared once for any number of searches on `device`.

    The database may lie on the host; it is then streamed to the device one shard at a time.
    """

    def __init__(self, database: Tensor, backend: str = "auto", device: torch.device | None = None) -> None:
        self.database, self.backend, self.device = database, backend, device or database.device
        check_backend(backend, self.device)
        self._shards: dict[int, Shard] = {}  # by their first row, as are the screens
        self._screens: dict[tuple[int, type[Screen]], Screen] = {}

    @exact_math()
    def search(self, queries: Tensor, k: int, within: Tensor | None = None) -> Neighbours:
        """Each query's k nearest rows in order, ties to the lower index, with float64 distances.

        Rows at or beyond a query's radius in `within` are not sought: that radius stands in their place.
        """
        mine = distributed.share(len(queries))
        queries = queries[mine]
        distances = torch.full((len(queries), k), torch.inf, dtype=torch.float64, device=self.device)
        if within is not None:
            distances[:] = within[mine, None]
        nearest = Neighbours(distances, torch.full_like(distances, len(self.database), dtype=torch.int64))
        # The radii are a view, so they shrink from shard to shard.
        self._sweep(Job(queries, distances[:, -1], k), functools.partial(_improve, nearest))
        return Neighbours(*map(distributed.gather, nearest))

    def search_others(self, rows: Tensor | None, k: int) -> Neighbours:
        """The neighbours of the database's own `rows` (all, if None), each leaving itself out."""
        queries = self.database if rows is None else self.database[rows.to(self.database.device)]
        own = torch.arange(len(queries), device=self.device) if rows is None else rows.to(self.device)
        return leave_out(self.search(queries, k + 1), own)

    @exact_math()
    def visit_balls(self, centres: Tensor, radii: Tensor, visit: Callable[[Tensor, Tensor], object]) -> None:
        """Call `visit(balls, rows)` on batches of pairs, until it has seen every row in every closed ball once."""
        radii = radii.to(self.device, torch.float64)
        self._sweep(Job(centres, radii.where(radii >= 0, torch.nan), 0), functools.partial(_test_balls, visit))

    def _sweep(self, job: Job, settle: Settle) -> None:
        """Offer every query and shard to `settle`, through ever finer screens."""
        if not len(job.queries):
            return
        sizes, (count, dimensions) = tiling(self.device), self.database.shape
        resident = self.database.device == self.device
        shards = slabs(count, min(sizes.shard_rows, (sizes.shard if resident else sizes.shard // 16) // dimensions + 1))
        shape = torch.Size((shards[0].stop, dimensions))
        kinds = choose_screens(self.backend, self.device, len(job.queries), shape, job.k)
        if magnitude(job.queries) > FLOAT32_MAGNITUDE:
            kinds = []
        order = torch.arange(len(job.queries), device=self.device)
        for rows in shards:
            shard, pending = self._shards.get(rows.start) or Shard.of(self.database[rows].to(self.device)), order
            if resident:
                self._shards[rows.start] = shard
            for kind in kinds:
                if len(pending) and shard.suits_float32:
                    screen = self._screens.get((rows.start, kind)) or kind(shard, job)
                    if resident and kind is kinds[0] and (len(shards) == 1 or not screen.copies_rows):
                        self._screens[rows.start, kind] = screen
                    pending = _offer(screen, job, pending, rows.start, settle)
            # In pieces, as the last resort copies its rows in float64.
            for piece in slabs(len(shard.rows), min(sizes.slab, sizes.shard // 32 // dimensions + 1)):
                if len(pending):
                    _offer(
                        Float64Screen(Shard.of(shard.rows[piece]), job), job, pending, rows.start + piece.start, settle
                    )


def _offer(screen: Screen, job: Job, pending: Tensor, offset: int, settle: Settle) -> Tensor:
    """Returns the queries that need a finer screen."""
    step = max(1, min(screen.block, screen.sizes.scores // (4 * job.k + screen.dimensions)))
    count = -(-len(pending) // step)
    left = torch.ones_like(pending, dtype=torch.bool)  # in one piece: small leftovers between tiles fragment the heap
    for positions, crowded in zip(pending.tensor_split(count), left.tensor_split(count), strict=True):
        crowded[:] = settle(screen, offset, job.part(positions), positions)
        if 2 * crowded.sum() > len(crowded):  # this screen is too coarse for this data
            break
    return pending[left]


def _improve(nearest: Neighbours, screen: Screen, offset: int, block: Job, positions: Tensor) -> Tensor:
    """Fold a block's neighbours into `nearest`. Those found before have lower indices, and so win ties."""
    queries, distances, rows, crowded = screen.nearest(block)
    positions = positions[queries]
    distances, order = torch.cat([nearest.distances[positions], distances], 1).sort(dim=1, stable=True)
    nearest.indices[positions] = torch.cat([nearest.indices[positions], rows + offset], 1).gather(
        1, order[:, : block.k]
    )
    nearest.distances[positions] = distances[:, : block.k]
    return crowded


def _test_balls(
    visit: Callable[[Tensor, Tensor], object], screen: Screen, offset: int, block: Job, positions: Tensor
) -> Tensor:
    balls, rows, crowded = screen.members(block)
    visit(positions[balls], rows + offset)
    return crowded


def leave_out(found: Neighbours, own: Tensor) -> Neighbours:
    """Drop each query's own row from its neighbours, or its last neighbour if duplicates crowded it out."""
    kept = (found.indices == own[:, None]).to(torch.uint8).argsort(dim=1, stable=True)[:, :-1]
    return Neighbours(found.distances.gather(1, kept), found.indices.gather(1, kept))


def knn(queries: Features, database: Features, k: int, backend: str = "auto", *, device: Device = None) -> Neighbours:
    """The k nearest rows of `database` to each query, exactly, in bounded memory.

    Returns `(distances, indices)`, both (m, k) and on the queries' device. Distances are Euclidean, not squared,
    and rise along each row; ties go to the lower index. Every `backend` ("auto", "cdist", "faiss") gives the same
    answer. The work is done on `device`: by default the inputs' GPU, else any GPU, else the CPU.

    >>> distances, indices = knn(torch.tensor([[0.0, 1.0]]), torch.tensor([[4.0, 4.0], [0.0, 1.0]]), k=2)
    >>> distances.tolist(), indices.tolist()
    ([[0.0, 5.0]], [[1, 0]])
    """
    home = queries.device if isinstance(queries, Tensor) else torch.device("cpu")
    asked, rows = as_features(queries, "queries", 0), as_features(database, "database", 0)
    chosen, (asked, rows) = place_sets(device, queries=asked, database=rows)
    if not isinstance(k, Integral) or not 1 <= k <= len(rows):
        raise InputError(f"k must be a whole number from 1 to the database's {len(rows)} rows, not {k!r}")

    def through_an_index(some: Tensor) -> Neighbours:
        check_finite(asked, "queries")
        return Index(check_finite(rows, "database"), backend, chosen).search(some, int(k))

    # A short search costs less than an index, or than checking its input. The kernel gives up on what would fail that.
    if is_one_call(backend, chosen, len(asked), rows.shape, k):
        lists = int8.nearest(asked, rows, int(k))
        distances, indices, crowded = map(torch.from_numpy, lists)
        if lists.crowded.any():
            distances[crowded], indices[crowded] = through_an_index(asked[crowded])
    else:
        distances, indices = through_an_index(asked)
    return Neighbours(distances.to(home, torch.promote_types(asked.dtype, rows.dtype)), indices.to(home))
