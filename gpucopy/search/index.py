"""The step that every back end shares: measure the candidates exactly, and keep the nearest."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from gpucopy import team
from gpucopy.errors import InputError
from gpucopy.features import Features, check_sets, magnitude
from gpucopy.hardware import Device, exact_math, tiling
from gpucopy.search.measure import drop_distant, pair_distances
from gpucopy.search.screens import Float32Screen, Float64Screen, Margin, Screen, check_backend, choose_screens
from gpucopy.search.tiles import Tile

FLOAT32_MAGNITUDE = 1e12  # larger values could overflow float32 scores


class Neighbours(NamedTuple):
    distances: Tensor
    indices: Tensor


@dataclass(frozen=True)
class _Block:
    """Some queries, screened against one shard."""

    positions: Tensor  # among all queries
    queries: Tensor
    shard: Tensor
    offset: int  # of the shard in the database
    tile: Tile
    margin: Margin
    budget: int


class Index:
    """A database of checked features, prepared once for any number of searches on `device`.

    The database may lie on the host; it is then streamed to the device one shard at a time.
    """

    def __init__(self, database: Tensor, backend: str = "auto", device: torch.device | None = None) -> None:
        self.database, self.backend, self.device = database, backend, device or database.device
        check_backend(backend, self.device)
        # A median, so that outliers do not drag the centre away from the bulk.
        sample = database[:: -(-len(database) // 33)].to(self.device)
        self._centre = sample.sort(0).values[len(sample) // 2]
        self._magnitude = magnitude(database)
        self._screens: dict[tuple[type[Screen], int, int], Screen] = {}

    @exact_math()
    def search(self, queries: Tensor, k: int, within: Tensor | None = None) -> Neighbours:
        """Each query's k nearest rows in order, ties to the lower index, with float64 distances.

        Rows beyond a query's radius in `within` are not sought: that radius stands in their place.
        """
        mine = team.share(len(queries))
        queries = queries[mine]
        distances = torch.full((len(queries), k), torch.inf, dtype=torch.float64, device=self.device)
        if within is not None:
            distances[:] = within[mine, None]
        nearest = Neighbours(distances, torch.full_like(distances, len(self.database), dtype=torch.int64))
        self._sweep(queries, k, functools.partial(_improve, nearest))
        return Neighbours(*map(team.gather, nearest))

    def search_others(self, rows: Tensor | None, k: int) -> Neighbours:
        """The neighbours of the database's own `rows` (all, if None), each leaving itself out."""
        queries = self.database if rows is None else self.database[rows.to(self.database.device)]
        own = torch.arange(len(queries), device=self.device) if rows is None else rows.to(self.device)
        return leave_out(self.search(queries, k + 1), own)

    @exact_math()
    def visit_balls(self, centres: Tensor, radii: Tensor, visit: Callable[[Tensor, Tensor], object]) -> None:
        """Call `visit(balls, rows)` on batches of pairs, until it has seen every row in every closed ball once."""
        self._sweep(centres, None, functools.partial(_test_balls, radii.to(self.device, torch.float64), visit))

    def _sweep(self, queries: Tensor, k: int | None, settle: Callable[[_Block], Tensor]) -> None:
        """Offer every query and shard to `settle`, which returns those queries that need a finer screen."""
        if not len(queries):
            return
        sizes, (count, dimensions) = tiling(self.device), self.database.shape
        order, farthest = self._order(queries)
        resident = self.database.device == self.device
        most_rows = min(sizes.shard_rows, (sizes.shard if resident else sizes.shard // 16) // dimensions)
        offset = 0
        for part in self.database.tensor_split(-(-count // max(most_rows, 2 * (k or 1)))):
            shard, pending = part.to(self.device), order
            kinds = choose_screens(self.backend, self.device, len(queries), shard.shape, k)
            if max(self._magnitude, farthest) > FLOAT32_MAGNITUDE:
                kinds = [Float64Screen]
            for kind in kinds:
                if not len(pending):
                    break
                key = kind, offset, len(shard)
                screen = self._screens.get(key) or kind(shard, self._centre)
                # Keep a screen only if that costs less memory than the database itself.
                if resident and kind is kinds[0] and (len(shard) == count or not issubclass(kind, Float32Screen)):
                    self._screens[key] = screen
                budget = len(shard) + 32 if kind is kinds[-1] else screen.budget(k or 1)
                pending = self._offer(screen, queries, pending, shard, offset, k or 1, budget, settle)
            offset += len(shard)

    def _offer(
        self,
        screen: Screen,
        queries: Tensor,
        pending: Tensor,
        shard: Tensor,
        offset: int,
        k: int,
        budget: int,
        settle: Callable[[_Block], Tensor],
    ) -> Tensor:
        scores = tiling(self.device).scores * 4 // screen.dtype.itemsize
        step = max(1, min(scores * screen.scores_per_value // len(shard), scores // (4 * k + shard.shape[1])))
        blocks, left = list(pending.tensor_split(-(-len(pending) // step))), []
        while blocks:
            positions = blocks.pop(0)
            block = queries[positions.to(queries.device)].to(self.device)
            crowded = settle(_Block(positions, block, shard, offset, *screen.scan(block, k), budget))
            left.append(positions[crowded])
            if 2 * len(left[-1]) > len(positions):  # this screen is too coarse for this data
                break
        return torch.cat(left + blocks)

    def _order(self, queries: Tensor) -> tuple[Tensor, float]:
        """Queries by their largest offset from the centre, so that those in a block suit one scale."""
        parts = queries.split(max(1, tiling(self.device).values // queries.shape[1]))
        offsets, order = torch.cat([(part.to(self.device) - self._centre).abs_().amax(1) for part in parts]).sort()
        return order, float(offsets[-1])


def _improve(nearest: Neighbours, block: _Block) -> Tensor:
    """Fold a block's true neighbours into `nearest`."""
    known = Neighbours(nearest.distances[block.positions], nearest.indices[block.positions])
    k = known.distances.shape[1]

    # Measuring k promising rows gives a radius that holds at least k rows...
    scores, columns = block.tile.take_best(k)
    rows, ranks = (scores <= block.margin.limits(known.distances[:, -1])[:, None]).nonzero(as_tuple=True)
    distances = torch.full_like(known.distances, torch.inf)
    distances[rows, ranks] = pair_distances(block.queries, block.shard, rows, columns[rows, ranks])
    best = _merge(known, Neighbours(distances, columns + block.offset))

    # ...and the margin names every other row that could lie within it.
    radii = best.distances[:, -1]
    rows, columns, _, crowded = block.tile.below(block.margin.limits(radii), block.budget)
    rows, columns = drop_distant(block.queries, block.shard, rows, columns, radii)
    distances = pair_distances(block.queries, block.shard, rows, columns)
    inside = (distances <= radii[rows]).nonzero()[:, 0]
    if len(inside):
        touched, more = _pad_by_row(rows[inside], distances[inside], columns[inside] + block.offset)
        best.distances[touched], best.indices[touched] = _merge(Neighbours(*(part[touched] for part in best)), more)

    for whole, before, after in zip(nearest, known, best, strict=True):
        whole[block.positions] = torch.where(crowded[:, None], before, after)
    return crowded


def _merge(kept: Neighbours, more: Neighbours) -> Neighbours:
    indices, by_index = torch.cat([kept.indices, more.indices], 1).sort(1)
    distances, order = torch.cat([kept.distances, more.distances], 1).gather(1, by_index).sort(dim=1, stable=True)
    k = kept.distances.shape[1]
    return Neighbours(distances[:, :k], indices.gather(1, order[:, :k]))


def _pad_by_row(rows: Tensor, distances: Tensor, indices: Tensor) -> tuple[Tensor, Neighbours]:
    """Pairs sorted by row, as a table with one line for each row that has any."""
    touched, lines, counts = rows.unique_consecutive(return_inverse=True, return_counts=True)
    slots = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[lines]
    shape = len(touched), int(counts.max())
    table = Neighbours(distances.new_full(shape, torch.inf), indices.new_zeros(shape))
    table.distances[lines, slots], table.indices[lines, slots] = distances, indices
    return touched, table


def _test_balls(all_radii: Tensor, visit: Callable[[Tensor, Tensor], object], block: _Block) -> Tensor:
    radii = all_radii[block.positions]
    rows, columns, scores, crowded = block.tile.below(block.margin.limits(radii), block.budget)
    inside = scores <= block.margin.limits(radii, side=-1)[rows]
    doubtful = (~inside).nonzero()[:, 0]
    distances = pair_distances(block.queries, block.shard, rows[doubtful], columns[doubtful])
    inside[doubtful] = distances <= radii[rows[doubtful]]
    visit(block.positions[rows[inside]], columns[inside] + block.offset)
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
    chosen, (asked, rows) = check_sets(device, 0, queries=queries, database=database)
    if not isinstance(k, Integral) or not 1 <= k <= len(rows):
        raise InputError(f"k must be a whole number from 1 to the database's {len(rows)} rows, not {k!r}")
    distances, indices = Index(rows, backend, chosen).search(asked, int(k))
    return Neighbours(distances.to(home, torch.promote_types(asked.dtype, rows.dtype)), indices.to(home))
