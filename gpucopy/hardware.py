"""Every choice that depends on the device, and the guards around torch's global state."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from typing import Any

import torch

from gpucopy.errors import InputError, brief

Device = str | torch.device | None


@dataclass(frozen=True)
class Tiling:
    """How much is worked on at once: what fits the caches on a CPU, and what fills the chip on a GPU."""

    shard_values: int  # database values (rows × dimensions) that a search prepares together
    shard_rows: int
    tile_rows: int  # database rows in one matrix product
    scores: int  # scores of query-row pairs that are held at once
    values: int  # elements in one step of an element-wise pass
    batch: int  # images in a forward pass
    matched: int  # images compared with their candidates at once

    def halved(self, times: int = 1) -> "Tiling":
        return Tiling(*(max(1, size >> times) for size in astuple(self)))


# A CPU's scores stay under 32 MiB, above which malloc maps fresh pages for every tile.
_CPU = Tiling(
    shard_values=2**26, shard_rows=2**18, tile_rows=2**14, scores=7 * 2**20, values=2**18, batch=8, matched=32
)
_CUDA = Tiling(
    shard_values=2**31, shard_rows=2**21, tile_rows=2**21, scores=2**27, values=2**26, batch=256, matched=2048
)
_halvings = ContextVar("halvings", default=0)


def tiling(device: torch.device) -> Tiling:
    sizes = _CUDA if device.type == "cuda" else _CPU
    return sizes.halved(_halvings.get()) if _halvings.get() else sizes


@contextmanager
def halved_tiling(times: int) -> Iterator[None]:
    """Within this block, every size in `tiling` is halved `times` more times."""
    token = _halvings.set(_halvings.get() + times)
    try:
        yield
    finally:
        _halvings.reset(token)


def pick_device(device: Device = None) -> torch.device:
    """The device asked for; by default CUDA where there is one, else the CPU."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"device {device!r} is not understood: {brief(error)}") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise InputError(f"device must be 'cpu' or 'cuda', not {device!r}: exact distances need float64")
    gpus = torch.cuda.device_count()
    if (chosen.index or 0) >= gpus:
        raise InputError(f"device {str(chosen)!r} was asked for, but torch sees {gpus} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def fits_on(device: torch.device, size: int) -> bool:
    """Whether `size` bytes can live on the device and leave room to work, and to train."""
    if device.type != "cuda":
        return True
    unreserved, _total = torch.cuda.mem_get_info(device)
    reserved_but_unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return size < (unreserved + reserved_but_unused) // 4


@functools.cache
def cpu_has(*instructions: str) -> bool:
    """Whether this CPU has any of these instruction sets."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name, False) for name in instructions)


def inner_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.T`: (m, d) and (n, d) to (m, n).

    On AMD's processors MKL leaves AVX-512 unused, and the same product as a 1 × 1 convolution is twice as fast.
    """
    if not (left.is_cpu and left.dtype == torch.float32 and cpu_has("avx512_f")):
        return left @ right.T
    image = left[None, None].permute(0, 3, 1, 2)  # (1, d, 1, m)
    filters = right[:, :, None, None]  # (n, d, 1, 1)
    # Not conv2d, which takes another path on one thread, and so would round differently under torchrun.
    maps = torch.mkldnn_convolution(image, filters, None, padding=(0, 0), stride=(1, 1), dilation=(1, 1), groups=1)
    return maps[0, :, 0].T


def network_dtype(device: torch.device) -> torch.dtype:
    """Half precision where the hardware computes it natively."""
    if device.type == "cuda":
        return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32
    return torch.bfloat16 if cpu_has("avx512_bf16", "amx_bf16") else torch.float32


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def exact_math() -> Iterator[None]:
    """Run without gradients, autocast or TF32, and leave the caller's settings as they were."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        # Parents first: whatever still differs afterwards was set explicitly, and so can be put back exactly.
        stack.callback(setattr, backends, "fp32_precision", backends.fp32_precision)
        backends.fp32_precision = "ieee"
        cuda_levels = backends.cudnn, backends.cuda.matmul, backends.cudnn.conv
        cpu_levels = backends.mkldnn.matmul, backends.mkldnn.conv
        for level in (*cuda_levels, *cpu_levels):
            if level.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, level, "fp32_precision", level.fp32_precision)
                level.fp32_precision = "ieee"
        yield
