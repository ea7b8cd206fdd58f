"""Other libraries' searches as filters: their answers are candidates like any others."""

from abc import abstractmethod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gpucopy.errors import InputError, MissingExtraError, brief
from gpucopy.features import split_evenly
from gpucopy.hardware import Tiling
from gpucopy.search.bounds import ErrorBound
from gpucopy.search.filters import Float32Filter, Tiles
from gpucopy.search.records import Shard
from gpucopy.search.tiles import RankedTile


class LibraryFilter(Float32Filter):
    EXTRA_RANKS = 8  # asked for beyond k, to show that nothing else is as near

    @abstractmethod
    def _search(self, points: Tensor, rows: slice, ranks: int) -> tuple[Tensor, Tensor]:
        """Squared distances in rising order and their positions among `rows`, both (m, ranks)."""

    def _row_ranges(self) -> list[slice]:
        return [slice(0, self.row_count)]

    def score(self, points: Tensor, k: int) -> tuple[ErrorBound, Tiles]:
        points = self.convert(points)
        bound = ErrorBound(vector_norm(points, dim=1), self.dimensions)

        def tiles() -> Tiles:
            for rows in self._row_ranges():
                width = rows.stop - rows.start
                squares, positions = self._search(points, rows, min(k + self.EXTRA_RANKS, width))
                scores = (squares - bound.squares[:, None]).to(self.dtype)
                yield rows.start, RankedTile(scores, positions, width)

        return bound, tiles()


class CdistFilter(LibraryFilter):
    def _row_ranges(self) -> list[slice]:
        return split_evenly(self.row_count, self.sizes.tile_rows)

    def _search(self, points: Tensor, rows: slice, ranks: int) -> tuple[Tensor, Tensor]:
        distances = torch.cdist(points, self.values[rows], compute_mode="use_mm_for_euclid_dist")
        nearest = distances.topk(ranks, largest=False)
        return nearest.values.square(), nearest.indices


class TreeFilter(LibraryFilter):
    """SciPy's k-d tree: in a few dimensions it beats any product on a CPU."""

    MAX_DIMENSIONS = 6
    EXTRA_RANKS = 1  # float64 leaves no doubt but for true ties
    dtype = torch.float64
    queries_at_once = 2**15

    def __init__(self, shard: Shard, sizes: Tiling) -> None:
        from scipy.spatial import KDTree

        super().__init__(shard, sizes)
        self.tree = KDTree(self.values.numpy(), balanced_tree=False, compact_nodes=False)

    def _search(self, points: Tensor, rows: slice, ranks: int) -> tuple[Tensor, Tensor]:
        found = self.tree.query(points.numpy(), ranks, workers=torch.get_num_threads())
        distances, positions = (torch.from_numpy(array).view(len(points), ranks) for array in found)
        return distances.square(), positions


class FaissFilter(LibraryFilter):
    """FAISS's flat index. It is given the tensors' own addresses, so that on a GPU nothing passes through the host.

    `faiss.contrib.torch_utils` does the same, but importing it would patch FAISS for the whole process.
    """

    GPU_MAX_RANKS = 2048  # FAISS-GPU aborts the process above this
    queries_at_once = 2**13  # FAISS tiles the product itself
    may_be_kept = False  # its memory lies outside torch's allocator, where a training run could not use it

    def __init__(self, shard: Shard, sizes: Tiling) -> None:
        super().__init__(shard, sizes)
        self.faiss = import_faiss(self.values.device)
        self.index = self._gpu_index() if self.values.is_cuda else self.faiss.IndexFlatL2(self.dimensions)
        rows = self.values.contiguous()
        self.index.add_c(len(rows), self._pointer(rows))

    def _gpu_index(self) -> Any:
        """The index owns its resources, which are freed with it."""
        faiss, device = self.faiss, self.values.device
        resources = faiss.StandardGpuResources()
        resources.setTempMemory(2 * 4 * self.sizes.scores)  # bytes for its two tiles of float32 scores
        resources.setPinnedMemory(0)  # only copies from the host would use it
        stream = faiss.cast_integer_to_cudastream_t(torch.cuda.current_stream(device).cuda_stream)
        resources.setDefaultStream(device.index, stream)  # so that its work is in order with torch's
        config = faiss.GpuIndexFlatConfig()
        config.device = device.index
        return faiss.GpuIndexFlatL2(resources, self.dimensions, config)

    def _search(self, points: Tensor, rows: slice, ranks: int) -> tuple[Tensor, Tensor]:
        points = points.contiguous()
        squares = points.new_empty((len(points), ranks))
        positions = points.new_empty((len(points), ranks), dtype=torch.int64)
        self.index.search_c(len(points), self._pointer(points), ranks, self._pointer(squares), self._pointer(positions))
        return squares, positions

    def _pointer(self, tensor: Tensor) -> Any:
        """To a contiguous float32 or int64 tensor, which the caller keeps alive."""
        if tensor.dtype == torch.int64:
            return self.faiss.cast_integer_to_idx_t_ptr(tensor.data_ptr())
        return self.faiss.cast_integer_to_float_ptr(tensor.data_ptr())


def import_faiss(device: torch.device) -> ModuleType:
    extra = "faiss-gpu" if device.type == "cuda" else "faiss-cpu"
    # The two packages own the same folder. Uninstalling one breaks the other, which pip still counts as installed.
    repair = f'In your gpucopy checkout, run: pip uninstall -y faiss-cpu faiss-gpu && pip install ".[{extra}]"'
    try:
        import faiss

        gpus = faiss.get_num_gpus()
    except (ImportError, RuntimeError, AttributeError) as error:  # missing; without CUDA's libraries; half removed
        raise MissingExtraError(f"faiss could not be imported ({brief(error)}). {repair}") from error
    if device.type == "cuda" and not gpus:
        raise InputError(f"this FAISS build has no GPU support. Use device='cpu', or replace it. {repair}")
    return faiss
