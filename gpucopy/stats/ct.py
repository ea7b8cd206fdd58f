"""The data-copying test C_T of Meehan, Chaudhuri and Dasgupta (2020), arXiv:2004.05675."""

import functools
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpucopy.errors import InputError
from gpucopy.features import Features, check_count, check_sets
from gpucopy.hardware import Device, exact_math
from gpucopy.search import Index
from gpucopy.settings import check_whole
from gpucopy.stats.kmeans import assign, fit_centres
from gpucopy.stats.moments import Projection
from gpucopy.stats.ranks import RankTest, rank_test, two_sided_pvalue

TAU = 20  # a cell counts if it has more generated samples than this
MIN_SAMPLES = TAU + 1
Z_ONE_SIDED = 1.6448536269514722  # the 5% level


@dataclass(frozen=True)
class Cell:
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
    ndb_over: float
    ndb_under: float
    cells: tuple[Cell, ...]
    centres: Tensor = field(repr=False, compare=False)  # in the projected space
    generated: "Placed" = field(repr=False, compare=False)
    heldout: "Placed" = field(repr=False, compare=False)

    @functools.cached_property
    def _without_cells(self) -> RankTest:
        """On first use: searching across cells costs more than C_T itself."""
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


class Placed:
    """Each point's cell, and its distance to the nearest training point `within` that cell and `overall`."""

    def __init__(self, points: Tensor, centres: Tensor, indexes: list[Index | None]) -> None:
        self._points, self._centres, self._indexes = points, centres.double(), indexes
        self.cells = assign(points, centres)
        self.within = points.new_full((len(points),), torch.inf, dtype=torch.float64)
        for cell, index in enumerate(indexes):
            if index:
                self.within[self.cells == cell] = index.search(points[self.cells == cell], 1).distances[:, 0]

    @functools.cached_property
    @exact_math()
    def overall(self) -> Tensor:
        # A point of another cell can be nearer only if the boundary between the two cells is.
        centres, overall = self._centres - self._centres.mean(0), self.within.clone()
        spans = torch.cdist(centres, centres, compute_mode="donot_use_mm_for_euclid_dist")
        squares = torch.cdist(self._points - self._centres.mean(0), centres).square()
        gaps = squares - squares.gather(1, self.cells[:, None])
        for cell, index in enumerate(self._indexes):
            near = ((self.cells != cell) & (gaps[:, cell] <= 2.001 * spans[cell, self.cells] * overall)).nonzero()[:, 0]
            if index and len(near):
                overall[near] = index.search(self._points[near], 1, within=overall[near]).distances[:, 0]
        return overall


class Partition:
    """Projected training points in k-means cells, with the held-out points placed among them."""

    def __init__(self, train: Tensor, heldout: Tensor, cells: int, seed: int, backend: str) -> None:
        self.centres = fit_centres(train, cells, seed)
        train_cells = assign(train, self.centres)
        self.train = train[train_cells.argsort(stable=True)]
        members = self.train.split(train_cells.bincount(minlength=cells).tolist())
        self.indexes = [Index(rows, backend) if len(rows) else None for rows in members]
        self.heldout = Placed(heldout, self.centres, self.indexes)

    def test(self, generated: Tensor) -> CTResult:
        samples = Placed(generated, self.centres, self.indexes)
        cells = tuple(self._test_cell(cell, samples) for cell in range(len(self.centres)))
        kept = [(cell.heldout, cell.z_u) for cell in cells if cell.z_u is not None]
        weighted = sum(weight * z for weight, z in kept)
        statistic = weighted / sum(weight for weight, _ in kept) if kept else math.nan
        # The cells' Z_U are independent standard normals when Q = P.
        pvalue = two_sided_pvalue(weighted / math.hypot(*(weight for weight, _ in kept))) if kept else math.nan
        over = sum(cell.z_representation > Z_ONE_SIDED for cell in cells) / len(cells)
        under = sum(cell.z_representation < -Z_ONE_SIDED for cell in cells) / len(cells)
        return CTResult(statistic, pvalue, over, under, cells, self.centres, samples, self.heldout)

    def _test_cell(self, cell: int, samples: Placed) -> Cell:
        generated, heldout = samples.within[samples.cells == cell], self.heldout.within[self.heldout.cells == cell]
        index = self.indexes[cell]
        train = len(index.database) if index else 0
        lacks = {"no training points": not train, "no held-out points": not len(heldout)}
        lacks[f"{TAU} or fewer generated samples"] = len(generated) <= TAU
        left_out = next((reason for reason, applies in lacks.items() if applies), None)
        z_u = None if left_out else rank_test(generated, heldout).z
        shares = proportion_z(len(generated), len(samples.cells), len(heldout), len(self.heldout.cells))
        return Cell(train, len(heldout), len(generated), z_u, shares, left_out)


def proportion_z(hits: int, total: int, other_hits: int, other_total: int) -> float:
    pooled = (hits + other_hits) / (total + other_total)
    variance = pooled * (1 - pooled) * (1 / total + 1 / other_total)
    return (hits / total - other_hits / other_total) / math.sqrt(variance) if variance else 0.0


class CTReference:
    """The real side of C_T, prepared once from checked features."""

    @exact_math()
    def __init__(
        self,
        train: Tensor,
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
        self.project = Projection.fit(train, pca_dim, device)
        self.train, self.heldout = self.project(train), self.project(heldout)
        self._options = cells, seed, backend

    @functools.cached_property
    def partition(self) -> Partition:
        partition = Partition(self.train, self.heldout, *self._options)
        self.train = partition.train  # the same rows sorted by cell, so that only one copy is kept
        return partition

    @exact_math()
    def test(self, generated: Tensor) -> CTResult:
        return self.partition.test(self.project(generated))

    @exact_math()
    def modified_test(self, generated: Tensor) -> CTResult:
        """With the roles of the training and generated sets swapped, in the same projection."""
        cells, seed, backend = self._options
        swapped = Partition(self.project(generated), self.heldout, min(cells, len(generated)), seed, backend)
        return swapped.test(self.train)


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

    With `modified`, the training and generated sets swap roles (Stein et al. 2023), which low diversity does
    not fool.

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
