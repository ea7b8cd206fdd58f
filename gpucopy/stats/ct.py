"""The data-copying test C_T of Meehan, Chaudhuri and Dasgupta (2020), arXiv:2004.05675.

k-means on the training set cuts the space into cells. In each cell, the Mann–Whitney Z_U compares the samples'
distances to their nearest training point with the held-out points' distances. C_T is the mean of the cells' Z_U,
weighted by their shares of the held-out points.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpucopy.distributed.sharded import Sharded, Table
from gpucopy.errors import InputError
from gpucopy.features import Features, check_count, check_sets
from gpucopy.hardware import Device, exact_math
from gpucopy.memory import retry_smaller
from gpucopy.search import Index
from gpucopy.settings import check_whole
from gpucopy.stats.kmeans import assign, fit_centres
from gpucopy.stats.moments import Projection, chunks
from gpucopy.stats.ranks import RankTest, rank_test, two_sided_pvalue

TAU = 20  # a cell counts if it has more generated samples than this
MIN_SAMPLES = TAU + 1
Z_ONE_SIDED = 1.6448536269514722  # the 5% level
QUERY_VALUES = 2**23  # the most values (rows × dimensions) that are searched for at once
ROUNDING_SLACK = 1.0005  # a cell whose boundary is barely too far is searched all the same


@dataclass(frozen=True)
class Cell:
    """How many points of each set lie in one k-means cell, and the cell's two tests."""

    train: int
    heldout: int
    generated: int
    z_u: float | None  # None if the cell was left out
    z_representation: float  # positive: over-represented among the generated samples
    left_out: str | None  # why


@dataclass(frozen=True)
class CTResult:
    """`statistic` is C_T: negative if samples lie closer to the training set than held-out data does.

    It is NaN, as is `pvalue`, if every cell had to be left out.
    """

    statistic: float
    pvalue: float  # two-sided
    ndb_over: float  # the share of cells that hold significantly too many samples
    ndb_under: float  # and too few
    cells: tuple[Cell, ...]
    centres: Tensor = field(repr=False, compare=False)  # in the projected space
    generated: "CellAssignment" = field(repr=False, compare=False)
    heldout: "CellAssignment" = field(repr=False, compare=False)

    @functools.cached_property
    def _without_cells(self) -> RankTest:
        """Computed on first use, since a search across cells costs more than C_T itself."""
        return rank_test(self.generated.overall, self.heldout.overall)

    @property
    def z_u(self) -> float:
        """The global Z_U, with neighbours sought in the whole training set."""
        return self._without_cells.z

    @property
    def probability(self) -> float:
        """U/mn: the chance that a sample is farther from the training set than a held-out point."""
        return self._without_cells.probability

    @property
    def probability_interval(self) -> tuple[float, float]:
        return self._without_cells.interval


class CellAssignment:
    """Projected points among a partition's cells. They may lie on the host, and are searched a chunk at a time.

    Either the points or the partition's training points may be divided among ranks. Every rank gets every result.
    """

    def __init__(self, points: Sharded, partition: "Partition") -> None:
        self._points, self._centres, self._indexes = points, partition.centres, partition.indexes
        self._train_ranks = partition.train.ranks
        self._own_cells = retry_smaller(lambda: assign(points.own, self._centres))
        within = torch.full_like(self._own_cells, torch.inf, dtype=torch.float64)
        for part, cells, distances in self._chunks(within):
            for cell, index in enumerate(self._indexes):
                members = (cells == cell).nonzero()[:, 0]
                if index is not None and len(members):
                    distances[members] = index.search(part[members], 1).distances[:, 0]
        self._own_within = self._train_ranks.minimum(within)

        self.cells = self._of_all_points(self._own_cells)  # (n,)
        # (n,): the distance to the nearest training point of the same cell, or infinity if it has none
        self.within = self._of_all_points(self._own_within)

    def _of_all_points(self, own_values: Tensor) -> Tensor:
        return self._points.with_own(own_values).whole().to(own_values.device)

    def _chunks(self, distances: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Points on the device, with their cells and a view of their `distances`."""
        rows = max(1, QUERY_VALUES // max(self._centres.shape))
        parts = chunks(self._points.own, self._centres.device, rows)
        return zip(parts, self._own_cells.split(rows), distances.split(rows), strict=True)

    @functools.cached_property
    @exact_math()
    def overall(self) -> Tensor:
        """(n,): the distance to the nearest training point of any cell. Its first use is a collective.

        Another cell can hold a nearer point only if its boundary is nearer. For x in the cell of centre a, the
        boundary with the cell of b lies at (‖x − b‖² − ‖x − a‖²) / (2‖a − b‖).
        """
        origin = self._centres.double().mean(0)
        centres = self._centres - origin
        separations = torch.cdist(centres, centres, compute_mode="donot_use_mm_for_euclid_dist")
        overall = self._own_within.clone()
        for part, cells, distances in self._chunks(overall):
            squares = torch.cdist(part - origin, centres).square()  # (rows, cells)
            excess = squares - squares.gather(1, cells[:, None])
            for cell, index in enumerate(self._indexes):
                reaches_boundary = excess[:, cell] <= 2 * separations[cell, cells] * distances * ROUNDING_SLACK
                near = (reaches_boundary & (cells != cell)).nonzero()[:, 0]
                if index is not None and len(near):
                    distances[near] = index.search(part[near], 1, within=distances[near]).distances[:, 0]
        return self._of_all_points(self._train_ranks.minimum(overall))


class Partition:
    """Projected training points in k-means cells, with the held-out points placed among them.

    It takes over `train` and sorts each rank's rows by cell, so that every cell's index is a view of the one copy.
    """

    def __init__(self, train: Sharded, heldout: Tensor, centres: Tensor, backend: str) -> None:
        self.train, self.centres = train, centres
        own_cells = retry_smaller(lambda: assign(train.own, centres))
        _reorder_rows(train.own, own_cells.argsort(stable=True).to(train.own.device))
        own_counts = own_cells.bincount(minlength=len(centres))
        self.train_counts: list[int] = train.ranks.sum(own_counts).tolist()
        by_cell = train.own.split(own_counts.tolist())
        self.indexes = [Index(rows, backend, centres.device) if len(rows) else None for rows in by_cell]
        self.heldout: CellAssignment = CellAssignment(Sharded.of(heldout), self)

    def test(self, generated: Table) -> CTResult:
        samples = CellAssignment(Sharded.of(generated), self)
        cells = tuple(self._test_cell(cell, samples) for cell in range(len(self.centres)))
        statistic, pvalue = _combine(cells)
        over = sum(cell.z_representation > Z_ONE_SIDED for cell in cells) / len(cells)
        under = sum(cell.z_representation < -Z_ONE_SIDED for cell in cells) / len(cells)
        return CTResult(statistic, pvalue, over, under, cells, self.centres, samples, self.heldout)

    def _test_cell(self, cell: int, samples: CellAssignment) -> Cell:
        generated = samples.within[samples.cells == cell]
        heldout = self.heldout.within[self.heldout.cells == cell]
        z_u, left_out = None, None
        if not self.train_counts[cell]:
            left_out = "no training points"
        elif not len(heldout):
            left_out = "no held-out points"
        elif len(generated) <= TAU:
            left_out = f"{TAU} or fewer generated samples"
        else:
            z_u = rank_test(generated, heldout).z
        z_representation = proportion_z(len(generated), len(samples.cells), len(heldout), len(self.heldout.cells))
        return Cell(self.train_counts[cell], len(heldout), len(generated), z_u, z_representation, left_out)


def _reorder_rows(points: Tensor, order: Tensor) -> None:
    """`points[:] = points[order]`, a few columns at a time, so that only a small part is ever held twice."""
    for columns in points.chunk(8, dim=1):
        columns.copy_(columns[order])


def _combine(cells: tuple[Cell, ...]) -> tuple[float, float]:
    """C_T = Σ w Z_U / Σ w, where w is a cell's held-out count, and its two-sided p-value by Stouffer's method."""
    kept = [(cell.heldout, cell.z_u) for cell in cells if cell.z_u is not None]
    if not kept:
        return math.nan, math.nan
    weights = [weight for weight, _ in kept]
    weighted_sum = sum(weight * z_u for weight, z_u in kept)
    # The cells' Z_U are independent standard normals if samples and held-out data have one distribution.
    return weighted_sum / sum(weights), two_sided_pvalue(weighted_sum / math.hypot(*weights))


def proportion_z(hits: int, total: int, other_hits: int, other_total: int) -> float:
    """The pooled two-proportion z-test: positive if the first share is the larger."""
    pooled = (hits + other_hits) / (total + other_total)
    variance = pooled * (1 - pooled) * (1 / total + 1 / other_total)
    return (hits / total - other_hits / other_total) / math.sqrt(variance) if variance else 0.0


class CTReference:
    """The real side of C_T, from checked features. It holds one projected copy of the training set.

    If that set is divided among ranks, all of them make the same calls, with the same held-out points and samples.
    """

    @exact_math()
    def __init__(
        self,
        train: Table,
        heldout: Tensor,
        cells: int,
        pca_dim: int | None,
        seed: int,
        backend: str,
        device: torch.device,
    ) -> None:
        check_whole("cells", cells)
        check_whole("seed", seed, minimum=0)
        if pca_dim is not None:
            check_whole("pca_dim", pca_dim)
        if cells > len(train):
            raise InputError(f"cells={cells} exceeds the {len(train)} training points")
        self._features = Sharded.of(train)
        self._cells, self._seed, self._backend, self._device = cells, seed, backend, device
        self.project = Projection.fit(train, pca_dim, device)
        self.heldout = self.project(heldout)

    @functools.cached_property
    def partition(self) -> Partition:
        return self._partition_of(self._features)

    @property
    def train(self) -> Tensor:
        """This rank's projected training points, sorted by cell."""
        return self.partition.train.own

    @exact_math()
    def _partition_of(self, features: Sharded) -> Partition:
        points = features.with_own(self.project(features.own))
        centres = fit_centres(points, min(self._cells, len(points)), self._seed, self._device)
        return Partition(points, self.heldout, self._features.ranks.first(centres), self._backend)

    @exact_math()
    def test(self, generated: Tensor) -> CTResult:
        return self.partition.test(self.project(generated))

    @exact_math()
    def modified_test(self, generated: Tensor) -> CTResult:
        """With the roles of the training and generated sets swapped, in the same projection."""
        return self._partition_of(Sharded.of(generated)).test(self.partition.train)


def ct_test(
    generated: Features,
    *,
    train: Features,
    heldout: Features,
    cells: int = 3,
    pca_dim: int | None = 64,
    seed: int = 0,
    modified: bool = False,
    backend: str = "auto",
    device: Device = None,
) -> CTResult:
    """Are generated samples closer to the training set than held-out data is?

    Features are projected on the training set's first `pca_dim` principal components and split into `cells`
    k-means cells. In each, Z_U compares the samples' and the held-out points' distances to the cell's nearest
    training point. C_T is the mean of these, weighted by the cells' shares of held-out data (Meehan, Chaudhuri
    and Dasgupta 2020). Negative means copying or low diversity, positive underfitting.

    With `modified`, the training and generated sets swap roles (Stein et al. 2023). Samples that are merely less
    varied than real data make C_T negative, but not the modified C_T.

    >>> train, heldout = torch.randn(2, 500, 8, generator=torch.Generator().manual_seed(0))
    >>> ct_test(train + 0.01, train=train, heldout=heldout).statistic < -10
    True
    """
    if heldout is None:
        raise InputError("C_T needs held-out data")
    chosen, (samples, real, unseen) = check_sets(device, 1, generated=generated, train=train, heldout=heldout)
    for role, features in ("generated", samples), ("train", real), ("heldout", unseen):
        check_count(len(features), role, MIN_SAMPLES)
    reference = CTReference(real, unseen, cells, pca_dim, seed, backend, chosen)
    return reference.modified_test(samples) if modified else reference.test(samples)
