"""The step that every back end shares: measure the candidates exactly, and keep the nearest."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gpucopy import team
from gpucopy.errors import InputError
from gpucopy.features import Features, as_features, check_features, check_finite, magnitude, place_sets
from gpucopy.hardware import Device, exact_math, tiling
from gpucopy.search.backends import check_backend, choose_screens
from gpucopy.search.measure import pair_distances
from gpucopy.search.screens import Float64Screen, Job, Screen, Shard, slabs
from gpucopy.search.shortlist import Shortlist
from gpucopy.search.tiles import by_query

FLOAT32_MAGNITUDE = 1e14  # larger values could overflow float32 scores
TOLERABLE_OFFSET = 6000  # d × ‖x‖² / ‖x − centre‖², above which rows are centred for float32


class Neighbours(NamedTuple):
    distances: Tensor
    indices: Tensor


class _Block(NamedTuple):
    """Some queries, screened against one shard."""

    positions: Tensor  # among all queries
    queries: Tensor
    rows: Tensor
    offset: int  # of the shard in the database
    shortlist: Shortlist


Settle = Callable[[_Block], Tensor]  # acts on a block's candidates, and says which queries need a finer screen


class Index:
    """A database of checked features, prepared once for any number of searches on `device`.

    The database may lie on the host; it is then streamed to the device one shard at a time.
    """

    def __init__(self, database: Tensor, backend: str = "auto", device: torch.device | None = None) -> None:
        self.database, self.backend, self.device = database, backend, device or database.device
        check_backend(backend, self.device)
        # A median, so that outliers do not drag the centre away from the bulk.
        sample = database[:: -(-len(database) // 17)].to(self.device)
        centre = sample.sort(0).values[len(sample) // 2]
        # A float32 score errs in proportion to d and to the points' squared norms.
        spreads = vector_norm(sample - centre, dim=1) * max(0, TOLERABLE_OFFSET / (len(centre) + 32) - 1) ** 0.5
        is_offset = bool((spreads < vector_norm(centre)).sum() > len(sample) // 2)
        self._whole = Shard(database, vector_norm(database, dim=1), centre, is_offset)
        self.suits_float32 = float(self._whole.norms.amax()) <= FLOAT32_MAGNITUDE  # and is finite
        self._screens: dict[tuple[int, type[Screen]], Screen] = {}  # by the shard's first row

    @exact_math()
    def search(self, queries: Tensor, k: int, within: Tensor | None = None) -> Neighbours:
        """Each query's k nearest rows in order, ties to the lower index, with float64 distances.

        Rows at or beyond a query's radius in `within` are not sought: that radius stands in their place.
        """
        mine = team.share(len(queries))
        queries = queries[mine]
        distances = torch.full((len(queries), k), torch.inf, dtype=torch.float64, device=self.device)
        if within is not None:
            distances[:] = within[mine, None]
        nearest = Neighbours(distances, torch.full_like(distances, len(self.database), dtype=torch.int64))
        # The radii are a view, so they shrink from shard to shard.
        self._sweep(Job(queries, distances[:, -1], k), functools.partial(_improve, nearest))
        return Neighbours(*map(team.gather, nearest))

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
        if not self.suits_float32 or magnitude(job.queries) > FLOAT32_MAGNITUDE:
            kinds = []
        order = torch.arange(len(job.queries), device=self.device)
        for rows in shards:
            shard, pending = self._whole.part(rows.start, rows.stop, self.device), order
            for kind in kinds:
                if len(pending):
                    screen = self._screens.get((rows.start, kind)) or kind(shard, job)
                    if resident and kind is kinds[0] and (len(shards) == 1 or not screen.copies_rows):
                        self._screens[rows.start, kind] = screen
                    pending = _offer(screen, job, pending, rows.start, settle)
            # In pieces, as the last resort copies its rows in float64.
            for piece in slabs(len(shard.rows), min(sizes.slab, sizes.shard // 32 // dimensions + 1)):
                if len(pending):
                    part = shard.part(piece.start, piece.stop, self.device)
                    _offer(Float64Screen(part, job), job, pending, rows.start + piece.start, settle)


def _offer(screen: Screen, job: Job, pending: Tensor, offset: int, settle: Settle) -> Tensor:
    """Returns the queries that need a finer screen."""
    step = max(1, min(screen.block, screen.sizes.scores // (4 * job.k + screen.dimensions)))
    pending, count = screen.arrange(job, pending), -(-len(pending) // step)
    left = torch.ones_like(pending, dtype=torch.bool)  # in one piece: small leftovers between tiles fragment the heap
    for positions, crowded in zip(pending.tensor_split(count), left.tensor_split(count), strict=True):
        block = job.part(positions)
        crowded[:] = settle(_Block(positions, block.queries, screen.shard.rows, offset, screen.propose(block)))
        if 2 * crowded.sum() > len(crowded):  # this screen is too coarse for this data
            break
    return pending[left]


def _improve(nearest: Neighbours, block: _Block) -> Tensor:
    """Fold a block's true neighbours into `nearest`."""
    queries, rows, _, crowded = block.shortlist.candidates()
    if len(queries):
        distances = pair_distances(block.queries, block.rows, queries, rows)
        present, (distances, rows) = by_query(queries, (distances, torch.inf), (rows + block.offset, 0))
        positions = block.positions[present]
        # By index first, so that the stable sort breaks ties. Those found before have lower indices still.
        rows, by_index = rows.sort(1)
        distances, order = torch.cat([nearest.distances[positions], distances.gather(1, by_index)], 1).sort(
            dim=1, stable=True
        )
        k = nearest.distances.shape[1]
        nearest.indices[positions] = torch.cat([nearest.indices[positions], rows], 1).gather(1, order[:, :k])
        nearest.distances[positions] = distances[:, :k]
    return crowded


def _test_balls(visit: Callable[[Tensor, Tensor], object], block: _Block) -> Tensor:
    (queries, rows, scores, crowded), radii = block.shortlist.candidates(), block.shortlist.radii
    inside = scores <= block.shortlist.margin.limits(radii, side=-1)[queries]
    doubtful = (~inside).nonzero()[:, 0]
    distances = pair_distances(block.queries, block.rows, queries[doubtful], rows[doubtful])
    inside[doubtful] = distances <= radii[queries[doubtful]]
    visit(block.positions[queries[inside]], rows[inside] + block.offset)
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
    asked, rows = check_features(queries, "queries", 0), as_features(database, "database", 0)
    chosen, (asked, rows) = place_sets(device, queries=asked, database=rows)
    if not isinstance(k, Integral) or not 1 <= k <= len(rows):
        raise InputError(f"k must be a whole number from 1 to the database's {len(rows)} rows, not {k!r}")
    index = Index(rows, backend, chosen)
    if not index.suits_float32:  # which spares ordinary data a pass: a quarter of the time, for a few queries
        check_finite(rows, "database")
    distances, indices = index.search(asked, int(k))
    return Neighbours(distances.to(home, torch.promote_types(asked.dtype, rows.dtype)), indices.to(home))
