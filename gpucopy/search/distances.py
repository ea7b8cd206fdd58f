"""Distances by subtraction in float64: the only ones that decide anything."""

from contextlib import suppress

import torch
from torch import Tensor

from gpucopy.hardware import tiling
from gpucopy.kernels import cuda, x86
from gpucopy.kernels.fallback import KernelError
from gpucopy.memory import in_batches


def pair_distances(queries: Tensor, database: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """distance[p] = ‖queries[rows[p]] − database[columns[p]]‖: (m, d), (n, d) and two of (pairs,) to (pairs,)."""
    with suppress(KernelError):
        if cuda.runs_on(queries.device):
            return cuda.pair_distances(queries, database, rows, columns)
        if x86.can_measure(queries.device):
            return x86.pair_distances(queries, database, rows, columns)
    return plain_pair_distances(queries, database, rows, columns)


def plain_pair_distances(queries: Tensor, database: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    def measure(pairs: slice) -> tuple[slice, Tensor]:
        differences = database.index_select(0, columns[pairs]).double()
        differences -= queries.index_select(0, rows[pairs]).double()
        return pairs, torch.linalg.vector_norm(differences, dim=1)

    distances = torch.empty(len(rows), dtype=torch.float64, device=queries.device)
    step = max(1, tiling(queries.device).values // queries.shape[1])
    for pairs, measured in in_batches(measure, len(rows), step):
        distances[pairs] = measured
    return distances
