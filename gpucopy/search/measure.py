"""Distances by subtraction in float64: the only ones that decide anything."""

import torch
from torch import Tensor

from gpucopy.hardware import runs_numba, runs_triton, tiling


def pair_distances(queries: Tensor, database: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """‖queries[rows] − database[columns]‖, pair by pair."""
    if runs_triton(queries.device):
        from gpucopy.search import kernels

        return kernels.pair_distances(queries, database, rows, columns)
    distances = torch.empty(len(rows), dtype=torch.float64, device=queries.device)
    if runs_numba(queries.device):
        from gpucopy.search.x86 import kernels as x86

        if x86.pair_distances(*(each.contiguous().numpy() for each in (queries, database, rows, columns, distances))):
            return distances  # or else torch names the fault
    step = max(1, tiling(queries.device).values // queries.shape[1])
    for row, column, out in zip(rows.split(step), columns.split(step), distances.split(step), strict=True):
        difference = database.index_select(0, column).double().sub_(queries.index_select(0, row).double())
        torch.linalg.vector_norm(difference, dim=1, out=out)
    return distances
