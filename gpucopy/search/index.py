"""The search as its callers see it: `Index` for repeated use, and `knn` for one call."""

from collections.abc import Callable
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from gpucopy.errors import InputError
from gpucopy.features import Features, check_sets
from gpucopy.hardware import Device, exact_math
from gpucopy.memory import retry_smaller
from gpucopy.search.backends import check_backend
from gpucopy.search.records import Queries, Ranking
from gpucopy.search.sweep import Prepared, Sweep


class Neighbours(NamedTuple):
    distances: Tensor  # (m, k), rising along each line
    indices: Tensor  # (m, k)


class Index:
    """A database (n, d) of checked features, prepared once for any number of searches on `device`.

    The database may lie on the host or be mapped from a file: it is read one shard at a time. If memory runs out, a
    search goes on with smaller shards and blocks.
    """

    def __init__(self, database: Tensor, backend: str = "auto", device: torch.device | None = None) -> None:
        self.database = database
        self.backend = backend
        self.device = device or database.device
        check_backend(backend, self.device)
        self._prepared = Prepared()

    @exact_math()
    def search(self, queries: Tensor, k: int, within: Tensor | None = None) -> Neighbours:
        """The k nearest rows to each of `queries` (m, d), ties to the lower index, with float64 distances.

        Rows at or beyond a query's radius in `within` (m,) are not sought: that radius stands in their place.
        """
        return retry_smaller(lambda: self._search(queries, k, within))

    def _search(self, points: Tensor, k: int, radii: Tensor | None) -> Neighbours:
        distances = torch.full((len(points), k), torch.inf, dtype=torch.float64, device=self.device)
        if radii is not None:
            distances[:] = radii[:, None]
        nearest = Neighbours(distances, torch.full_like(distances, len(self.database), dtype=torch.int64))
        shrinking_radii = distances[:, -1]  # a view, so that each shard is searched with what the earlier ones gave
        for positions, ranking, first_row in self._sweep(Queries(points, shrinking_radii, k)):
            _merge(nearest, positions, ranking, first_row)
        return nearest

    def search_others(self, rows: Tensor | None, k: int) -> Neighbours:
        """The neighbours of the database's own `rows` (all, if None), each leaving itself out."""
        queries = self.database if rows is None else self.database[rows.to(self.database.device)]
        own = torch.arange(len(queries), device=self.device) if rows is None else rows.to(self.device)
        return leave_out(self.search(queries, k + 1), own)

    @exact_math()
    def visit_balls(self, centres: Tensor, radii: Tensor, visit: Callable[[Tensor, Tensor], object]) -> None:
        """Call `visit(balls, rows)` on batches of pairs, until it has seen every row in every closed ball once."""
        radii = radii.to(self.device, torch.float64)
        radii = radii.where(radii >= 0, torch.nan)  # no row is within NaN, whereas a negative radius would be squared
        for positions, members, first_row in self._sweep(Queries(centres, radii, k=0)):
            visit(positions[members.balls], members.rows + first_row)

    def _sweep(self, queries: Queries) -> Sweep:
        return Sweep(self.database, queries, self.backend, self._prepared)


def _merge(nearest: Neighbours, positions: Tensor, ranking: Ranking, first_row: int) -> None:
    """Fold a block's ranking into `nearest`. What was found before has lower indices, and so wins ties."""
    k = nearest.distances.shape[1]
    queries = positions[ranking.queries]
    distances = torch.cat([nearest.distances[queries], ranking.distances], 1)
    indices = torch.cat([nearest.indices[queries], ranking.rows + first_row], 1)
    distances, order = distances.sort(dim=1, stable=True)
    nearest.indices[queries] = indices.gather(1, order[:, :k])
    nearest.distances[queries] = distances[:, :k]


def leave_out(found: Neighbours, own: Tensor) -> Neighbours:
    """Drop each query's `own` row (m,) from its neighbours, or its last neighbour if duplicates displaced that row."""
    is_own = found.indices == own[:, None]
    own_last = is_own.to(torch.uint8).argsort(dim=1, stable=True)
    kept = own_last[:, :-1]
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
    chosen, (points, rows) = check_sets(device, minimum=0, queries=queries, database=database)
    if points is None or rows is None:
        raise InputError("queries and database must be (n, d) arrays of numbers, not None")
    if not isinstance(k, Integral) or not 1 <= k <= len(rows):
        raise InputError(f"k must be a whole number from 1 to the database's {len(rows)} rows, not {k!r}")
    distances, indices = Index(rows, backend, chosen).search(points, int(k))
    return Neighbours(distances.to(home, torch.promote_types(points.dtype, rows.dtype)), indices.to(home))
