"""The Triton kernels. Ask `runs_on` first. Each function raises `KernelError` if Triton cannot build or launch it.

Triton is imported only inside these functions, as it is slow to import and missing on some platforms.
"""

import functools

import torch
from torch import Tensor

from gpucopy.kernels.fallback import KernelFamily

family = KernelFamily("Triton")


def runs_on(device: torch.device) -> bool:
    return family.is_on and _is_supported(device)


@functools.cache
def _is_supported(device: torch.device) -> bool:
    """Triton supports Ampere (sm_80) and later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def add_and_norm(stream: Tensor, update: Tensor, epsilon: float) -> Tensor:
    with family.guard():
        from gpucopy.kernels.cuda import norm

        return norm.add_and_norm(stream, update, epsilon)


def round_to_half(points: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    with family.guard():
        from gpucopy.kernels.cuda import search

        return search.round_to_half(points, scale)


def group_minima(queries: Tensor, rows: Tensor, squares: Tensor, factor: float, size: int) -> tuple[Tensor, Tensor]:
    with family.guard():
        from gpucopy.kernels.cuda import search

        return search.group_minima(queries, rows, squares, factor, size)


def pair_distances(queries: Tensor, database: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    with family.guard():
        from gpucopy.kernels.cuda import search

        return search.pair_distances(queries, database, rows, columns)
