"""The x86 kernels, behind a few functions: an int8 search, and int16 layers for a vision transformer.

Ask the matching `can_...` first. It compiles the kernel and checks it against its reference implementation, once.
The kernels need AVX2 and Numba, which is imported only inside these functions.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpucopy.hardware import cpu_has
from gpucopy.kernels.fallback import KernelFamily
from gpucopy.kernels.x86 import checks

family = KernelFamily("x86")

MAX_DIMENSIONS = 2**16  # of a search, or a product could overflow int32


def is_supported(device: torch.device) -> bool:
    return device.type == "cpu" and cpu_has("avx2")


def can_search(device: torch.device) -> bool:
    return can_measure(device) and family.passes(checks.search)


def can_measure(device: torch.device) -> bool:
    return is_supported(device) and family.passes(checks.pair_distances)


def can_run_int16(device: torch.device) -> bool:
    return is_supported(device) and family.passes(checks.int16_layers)


def int16_is_fastest(device: torch.device) -> bool:
    """Whether the int16 layers outrun torch's best precision, and work."""
    if not is_supported(device) or cpu_has("amx_bf16"):
        return False
    uses_half_the_width = cpu_has("avx512_f") and not cpu_has("avx512_vnni")
    return not uses_half_the_width and can_run_int16(device)


def nearest(queries: Tensor, rows: Tensor, k: int, radii: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The k nearest of `rows` (n, d) to each of `queries` (m, d), among those nearer than its radius (m,).

    Returns the fields of `NeighbourLists`, or raises `KernelError`.
    """
    query_array, row_array, radius_array = _as_arrays(queries, rows, radii)
    with family.guard():
        from gpucopy.kernels.x86 import search_tasks

        lists = search_tasks.nearest(query_array, row_array, k, radius_array)
    return torch.from_numpy(lists.distances), torch.from_numpy(lists.rows), torch.from_numpy(lists.overflowed)


def pair_distances(queries: Tensor, database: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """‖queries[rows] − database[columns]‖ in float64, pair by pair. It may raise `KernelError`."""
    distances = torch.empty(len(rows), dtype=torch.float64, device="cpu")
    arrays = _as_arrays(queries, database, rows, columns, distances)
    with family.guard():
        from gpucopy.kernels.x86 import search

        all_exist = search.pair_distances(*arrays)
    if not all_exist:
        raise IndexError("a pair names a row or a dimension that does not exist")
    return distances


def _as_arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def int16_linear(weight: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """The function x ↦ x @ weight.T + bias."""
    from gpucopy.kernels.x86 import linear

    return linear.QuantisedLinear(weight, bias)


def int16_attention(heads: Tensor, count: int) -> Tensor:
    from gpucopy.kernels.x86 import attention

    return attention.attend(heads, count)


def map_images(network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    from gpucopy.kernels.x86 import threads

    return threads.map_images(network, images)
