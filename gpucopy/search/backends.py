"""Which filters each back end uses."""

from typing import get_args

import torch

from gpucopy.kernels import cuda, x86
from gpucopy.search.filters import Filter, Float32Filter
from gpucopy.search.float16 import Float16Filter
from gpucopy.search.int8 import Int8Filter
from gpucopy.search.libraries import CdistFilter, FaissFilter, TreeFilter, import_faiss
from gpucopy.settings import Backend, check_choice


def check_backend(backend: str, device: torch.device) -> None:
    check_choice("backend", backend, get_args(Backend))
    if backend == "faiss":
        import_faiss(device)


def choose_filters(backend: str, rows: torch.Tensor, query_count: int, k: int) -> list[type[Filter]]:
    """The filters to try on a shard's `rows` (n, d) before float64, least precise first. A ball test has k = 0."""
    row_count, dimensions = rows.shape
    wants_ranking = k > 0  # which is all that the other libraries give
    if backend == "cdist" and wants_ranking:
        return [CdistFilter]
    faiss_can_rank = rows.is_cpu or k + FaissFilter.EXTRA_RANKS <= FaissFilter.GPU_MAX_RANKS
    if backend == "faiss" and wants_ranking and faiss_can_rank:
        return [FaissFilter]

    if Float16Filter.suits(row_count, dimensions, k) and cuda.runs_on(rows.device):
        return [Float16Filter, Float32Filter]
    has_int8 = Int8Filter.suits(row_count, dimensions, k) and x86.can_search(rows.device)
    repays_a_tree = min(query_count, row_count) >= (4096 if has_int8 else 256)
    if rows.is_cpu and wants_ranking and dimensions <= TreeFilter.MAX_DIMENSIONS and repays_a_tree:
        return [TreeFilter]
    return [Int8Filter, Float32Filter] if has_int8 else [Float32Filter]
