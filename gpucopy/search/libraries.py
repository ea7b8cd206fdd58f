"""Other libraries' searches as screens: their answers are candidates like any others."""

import functools
from abc import abstractmethod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gpucopy.errors import InputError, import_extra
from gpucopy.features import slabs
from gpucopy.search.job import Job, Shard
from gpucopy.search.margin import Margin
from gpucopy.search.screens import Float32Screen, Tiles
from gpucopy.search.tiles import RankedTile


class LibraryScreen(Float32Screen):
    SPARE = 8  # ranks asked for beyond k, to show that nothing else is as near

    @abstractmethod
    def _nearest(self, moved: Tensor, rows: slice, count: int) -> tuple[Tensor, Tensor]:
        """Squared distances in rising order, and their places among `rows`."""

    def _stretches(self) -> list[slice]:
        return [slice(0, self.width)]

    def scan(self, queries: Tensor, k: int) -> tuple[Margin, Tiles]:
        moved, margin = self.prepare(queries)

        def tiles() -> Tiles:
            for rows in self._stretches():
                width = rows.stop - rows.start
                squares, places = (
                    part.to(moved.device) for part in self._nearest(moved, rows, min(k + self.SPARE, width))
                )
                yield rows.start, RankedTile((squares - margin.squares[:, None]).to(self.dtype), places, width)

        return margin, tiles()


class CdistScreen(LibraryScreen):
    def _stretches(self) -> list[slice]:
        return slabs(self.width, self.sizes.slab)

    def _nearest(self, moved: Tensor, rows: slice, count: int) -> tuple[Tensor, Tensor]:
        distances = torch.cdist(moved, self.values[rows], compute_mode="use_mm_for_euclid_dist")
        nearest = distances.topk(count, largest=False)
        return nearest.values.square(), nearest.indices


class TreeScreen(LibraryScreen):
    """SciPy's k-d tree: in a few dimensions it beats any product on a CPU."""

    dtype = torch.float64
    SPARE = 1  # float64 leaves no doubt but for true ties
    block = 2**15

    def __init__(self, shard: Shard, job: Job) -> None:
        from scipy.spatial import KDTree

        super().__init__(shard, job)
        self.tree = KDTree(self.values.numpy(), balanced_tree=False, compact_nodes=False)

    def _nearest(self, moved: Tensor, rows: slice, count: int) -> tuple[Tensor, Tensor]:
        found = self.tree.query(moved.numpy(), count, workers=torch.get_num_threads())
        distances, places = (torch.from_numpy(part).view(len(moved), count) for part in found)
        return distances.square(), places


class FaissScreen(LibraryScreen):
    GPU_MAX_RANKS = 2048  # FAISS-GPU aborts the process above this
    block = 2**13  # FAISS tiles the product itself

    def __init__(self, shard: Shard, job: Job) -> None:
        super().__init__(shard, job)
        faiss = import_faiss(self.values.device)
        self.index, self.copies_rows = faiss.IndexFlatL2(self.dimensions), True
        if self.values.is_cuda:
            self.index = faiss.index_cpu_to_gpu(_faiss_resources(), self.values.device.index, self.index)
        # Host arrays: faiss.contrib.torch_utils would patch FAISS for the whole process.
        self.index.add(self.values.cpu().numpy())

    def _nearest(self, moved: Tensor, rows: slice, count: int) -> tuple[Tensor, Tensor]:
        squares, places = self.index.search(moved.cpu().numpy(), count)
        return torch.from_numpy(squares), torch.from_numpy(places)


def import_faiss(device: torch.device) -> ModuleType:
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
