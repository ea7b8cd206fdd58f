"""Distances by subtraction in float64: the only ones that decide anything."""

import torch
from torch import Tensor

from gpucopy.hardware import runs_triton, tiling


def pair_distances(queries: Tensor, database: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """‖queries[rows] − database[columns]‖, pair by pair."""
    if runs_triton(queries.device):
        from gpucopy.search import kernels

        return kernels.pair_distances(queries, database, rows, columns)
    return _subtract(queries, database, rows, columns, torch.float64)


def drop_distant(
    queries: Tensor, database: Tensor, rows: Tensor, columns: Tensor, radii: Tensor
) -> tuple[Tensor, Tensor]:
    """Drop the pairs that float32, at a third of the cost on a CPU, shows to lie beyond their query's radius."""
    if queries.is_cuda or torch.float64 in (queries.dtype, database.dtype):
        return rows, columns
    rough = _subtract(queries, database, rows, columns, torch.float32)
    near = (rough <= radii[rows] * (1 + (queries.shape[1] + 8) * 2.0**-23) + 1e-18) | rough.isinf()
    return rows[near], columns[near]


def _subtract(queries: Tensor, database: Tensor, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    distances = torch.empty(len(rows), dtype=dtype, device=queries.device)
    step = max(1, tiling(queries.device).values // queries.shape[1])
    for row, column, out in zip(rows.split(step), columns.split(step), distances.split(step), strict=True):
        difference = database.index_select(0, column).to(dtype).sub_(queries.index_select(0, row).to(dtype))
        torch.linalg.vector_norm(difference, dim=1, out=out)
    return distances
