"""Screens score every query against a shard in low precision, and bound the error of doing so.

A screen centres and rounds queries q and rows x to q̂ and x̂, and scores ‖x̂‖² − 2 q̂·x̂. Rounding moves a
distance by at most ‖q − q̂‖ + ‖x − x̂‖, and both are measured, so `Margin` can say which scores a row within
a given distance may have. docs/search.md has the proof.
"""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from gpucopy import hardware
from gpucopy.errors import InputError, import_extra
from gpucopy.search.tiles import DenseTile, GroupTile, RankedTile, Tile
from gpucopy.settings import Backend, check_choice

SPARE = 8  # ranks asked of another library beyond k, to show that nothing else is as near


class Rounded(NamedTuple):
    values: Tensor
    norms: Tensor  # ‖x̂‖
    errors: Tensor  # ‖x − x̂‖


@dataclass(frozen=True)
class Margin:
    """Translates distances from a block of queries into bounds on scores."""

    norms: Tensor
    errors: Tensor
    worst_row_error: Tensor
    worst_relative_row_error: Tensor
    noise: float  # relative error of a sum of d products
    underflow: float

    def limits(self, radii: Tensor, side: int = 1) -> Tensor:
        """No row within its query's radius scores above this. With side=-1: no row outside scores at or below."""
        # A row near the query has about its norm, so far outliers do not loosen the bound.
        largest_norm = self.norms + self.errors + radii
        row_errors = torch.fmin(self.worst_row_error, self.worst_relative_row_error * largest_norm)
        reach = (radii + side * (1 + self.noise) * (self.errors + row_errors)).clamp(min=0)
        arithmetic = self.noise * (2 * self.norms + reach).square() + self.underflow
        return reach.square() - self.norms.square() + side * arithmetic


class Screen(ABC):
    dtype = torch.float32  # of centring and of scores
    extra_noise = 0.0
    scores_per_value = 1  # how many scores one stored value stands for

    def __init__(self, shard: Tensor, centre: Tensor) -> None:
        self.centre, (self.width, self.dimensions) = centre, shard.shape
        self.rows = self._round_all(shard)
        self.worst_error = self.rows.errors.amax().double()
        true_norms = (self.rows.norms - self.rows.errors).clamp(min=torch.finfo(self.dtype).tiny)
        self.worst_relative_error = (self.rows.errors / true_norms).amax().double()
        # Padding rows score infinity.
        self.squares = pad(self.rows.norms.square(), (0, len(self.rows.values) - self.width), value=torch.inf)

    def _round_all(self, shard: Tensor) -> Rounded:
        step, values, sizes = max(1, hardware.tiling(shard.device).values // self.dimensions), None, []
        for start in range(0, self.width, step):
            part = self._round_rows(self._centred(shard[start : start + step]))
            if values is None:
                values = part.values.new_empty((-(-self.width // 32) * 32, part.values.shape[1]))
                values[self.width :] = 0
            values[start : start + len(part.values)] = part.values
            sizes.append((part.norms, part.errors))
        assert values is not None
        return Rounded(values, *map(torch.cat, zip(*sizes, strict=True)))

    def _centred(self, points: Tensor) -> Tensor:
        wide = torch.promote_types(points.dtype, self.dtype)
        return (points.to(wide) - self.centre).to(self.dtype)

    def _rounded(self, values: Tensor, centred: Tensor, restored: Tensor | None = None) -> Rounded:
        """`restored` is what `values` stand for, if they differ from `centred`. It is overwritten."""
        norms = vector_norm(centred if restored is None else restored, dim=1)
        errors = 0 if restored is None else vector_norm(restored.sub_(centred), dim=1)
        return Rounded(values, norms, errors + 4 * torch.finfo(self.dtype).eps * (norms + errors))

    def _round_rows(self, centred: Tensor) -> Rounded:
        return self._rounded(centred, centred)

    def budget(self, k: int) -> int:
        """Candidates per query beyond which screening again, more finely, is cheaper than measuring them."""
        return self.width // 96 + 4 * k

    def scan(self, queries: Tensor, k: int) -> tuple[Tile, Margin]:
        tile, rounded = self._scan(self._centred(queries), k)
        limits = torch.finfo(self.dtype)
        noise = (self.dimensions + 16) * limits.eps + self.extra_noise
        sizes = rounded.norms.double(), rounded.errors.double(), self.worst_error, self.worst_relative_error
        return tile, Margin(*sizes, noise, 64 * self.dimensions * limits.tiny)

    @abstractmethod
    def _scan(self, centred: Tensor, k: int) -> tuple[Tile, Rounded]: ...


class Float32Screen(Screen):
    def _scan(self, centred: Tensor, k: int) -> tuple[Tile, Rounded]:
        scores = torch.addmm(self.squares, centred, self.rows.values.T, alpha=-2)
        return DenseTile(scores, k), self._rounded(centred, centred)


class Float64Screen(Float32Screen):
    dtype = torch.float64


class Int8Screen(Screen):
    """oneDNN's int8 product, which uses AVX2, VNNI or AMX. Rows have a scale each, a block of queries has one."""

    def __init__(self, shard: Tensor, centre: Tensor) -> None:
        self._steps: list[Tensor] = []
        super().__init__(shard, centre)
        self.steps = -2 * pad(torch.cat(self._steps), (0, len(self.squares) - self.width), value=1.0)
        self.zero_points = torch.zeros_like(self.steps, dtype=torch.int64)
        self.rows = self.rows._replace(
            values=torch.ops.onednn.qlinear_prepack(self.rows.values, [256, self.dimensions])
        )

    def _round_rows(self, centred: Tensor) -> Rounded:
        steps = centred.abs().amax(1, keepdim=True).clamp_(min=1e-12) / 127
        self._steps.append(steps[:, 0])
        levels = (centred / steps).round_()
        return self._rounded(levels.to(torch.int8), centred, levels.mul_(steps))

    def _scan(self, centred: Tensor, k: int) -> tuple[Tile, Rounded]:
        top = hardware.int8_query_levels()
        step = float(centred.abs().amax().clamp(min=1e-12) / top)
        levels = (centred / step).round_()
        rounded = self._rounded((levels + (top + 1)).to(torch.uint8), centred, levels.mul_(step))
        scores = torch.ops.onednn.qlinear_pointwise(
            *(rounded.values, step, top + 1),
            *(self.rows.values, self.steps, self.zero_points, self.squares),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        return DenseTile(scores, k), rounded


class TensorCoreScreen(Screen):
    """A float16 product fused with its reduction, so that scores never reach the GPU's memory."""

    GROUP = 128
    extra_noise = GROUP * 2.0**-23  # the member's number overwrites a score's last bits
    scores_per_value = GROUP // 2

    def __init__(self, shard: Tensor, centre: Tensor) -> None:
        low, high = torch.aminmax(shard)
        exponent = math.frexp(float(high - low))[1]
        self.scale = 2.0 ** min(60, 14 - exponent)
        super().__init__(shard, centre)

    def budget(self, k: int) -> int:
        return super().budget(k) + (k + 1) * self.GROUP

    def _round_rows(self, centred: Tensor) -> Rounded:
        from gpucopy.search import kernels

        values, norms, errors = kernels.round_to_half(centred, self.scale)
        return Rounded(values, norms, errors + 4 * torch.finfo(self.dtype).eps * (norms + errors))

    def _scan(self, centred: Tensor, k: int) -> tuple[Tile, Rounded]:
        from gpucopy.search import kernels

        rounded = self._round_rows(centred)
        rows, squares = self.rows.values[: self.width], self.squares[: self.width]
        lowest, second = kernels.group_minima(rounded.values, rows, squares, -2 / self.scale**2, self.GROUP)
        return GroupTile(lowest, second, self.GROUP, self.width), rounded


class LibraryScreen(Screen):
    """Another library's search, whose answers are candidates like any others."""

    @abstractmethod
    def _nearest(self, centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Squared distances and columns."""

    def _scan(self, centred: Tensor, k: int) -> tuple[Tile, Rounded]:
        rounded = self._rounded(centred, centred)
        squares, columns = self._nearest(centred, min(k + SPARE, self.width))
        scores = squares.to(centred.device).double() - rounded.norms.double().square()[:, None]
        return RankedTile(scores, columns.to(centred.device), self.width), rounded


class CdistScreen(LibraryScreen):
    def _nearest(self, centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
        distances = torch.cdist(centred, self.rows.values[: self.width], compute_mode="use_mm_for_euclid_dist")
        nearest = distances.topk(count, largest=False)
        return nearest.values.square(), nearest.indices


class TreeScreen(LibraryScreen):
    """SciPy's k-d tree: in a few dimensions it beats any product on a CPU."""

    dtype = torch.float64
    scores_per_value = 256

    def __init__(self, shard: Tensor, centre: Tensor) -> None:
        from scipy.spatial import KDTree

        super().__init__(shard, centre)
        self.tree = KDTree(self.rows.values[: self.width].numpy(), balanced_tree=False)

    def _nearest(self, centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
        count = min(count, max(2, count - SPARE + 1))  # float64 leaves no doubt but for true ties
        found = self.tree.query(centred.numpy(), count, workers=torch.get_num_threads())
        distances, columns = (torch.from_numpy(part).view(len(centred), count) for part in found)
        return distances.square(), columns


class FaissScreen(LibraryScreen):
    GPU_MAX_RANKS = 2048  # FAISS-GPU aborts the process above this
    scores_per_value = 16  # FAISS tiles the product itself

    def __init__(self, shard: Tensor, centre: Tensor) -> None:
        super().__init__(shard, centre)
        faiss = _faiss(shard.device)
        self.index = faiss.IndexFlatL2(self.dimensions)
        if shard.is_cuda:
            self.index = faiss.index_cpu_to_gpu(_faiss_resources(), shard.device.index, self.index)
        # Host arrays: faiss.contrib.torch_utils would patch FAISS for the whole process.
        self.index.add(self.rows.values[: self.width].cpu().numpy())

    def _nearest(self, centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
        squares, columns = self.index.search(centred.cpu().numpy(), count)
        return torch.from_numpy(squares), torch.from_numpy(columns)


def _faiss(device: torch.device) -> ModuleType:
    faiss = import_extra("faiss", "faiss-gpu" if device.type == "cuda" else "faiss-cpu")
    if device.type == "cuda" and not faiss.get_num_gpus():
        raise InputError(
            "this FAISS build has no GPU support. Use device='cpu', or in your gpucopy checkout run: "
            'pip uninstall faiss-cpu && pip install ".[faiss-gpu]"'
        )
    return faiss


@functools.cache
def _faiss_resources() -> Any:
    return import_extra("faiss", "faiss-gpu").StandardGpuResources()


def check_backend(backend: str, device: torch.device) -> None:
    check_choice("backend", backend, get_args(Backend))
    if backend == "faiss":
        _faiss(device)


def choose_screens(
    backend: str, device: torch.device, queries: int, shape: torch.Size, k: int | None
) -> list[type[Screen]]:
    """The screens to try, coarsest first. A ball test has no k, and cannot use a ranking."""
    width, dimensions = shape
    if k and backend == "cdist":
        return [CdistScreen, Float64Screen]
    if k and backend == "faiss" and (device.type == "cpu" or k + SPARE <= FaissScreen.GPU_MAX_RANKS):
        return [FaissScreen, Float64Screen]
    if hardware.runs_triton(device) and width >= 8 * TensorCoreScreen.GROUP * (k or 1) and dimensions >= 16:
        return [TensorCoreScreen, Float32Screen, Float64Screen]
    if device.type == "cpu" and k and dimensions <= 6 and min(queries, width) >= 256:
        return [TreeScreen, Float64Screen]
    # Rounding the rows costs as much as screening a few hundred queries in float32.
    pays = queries >= 256 and width >= 128 * (k or 2) and dimensions >= 32
    if device.type == "cpu" and hardware.int8_query_levels() and pays and dimensions <= 2**16:  # or int32 overflows
        return [Int8Screen, Float32Screen, Float64Screen]
    return [Float32Screen, Float64Screen]
