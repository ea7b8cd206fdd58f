"""Every choice that depends on the device, and the guards around torch's global state."""

import functools
import importlib.util
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gpucopy.errors import InputError, brief

Device = str | torch.device | None


@dataclass(frozen=True)
class Tiling:
    """How much is worked on at once: what fits the caches on a CPU, what fills the chip on a GPU."""

    shard: int  # database values (rows × dimensions) screened together
    shard_rows: int
    slab: int  # rows in one product
    scores: int  # query-row scores held at once
    values: int  # elements in one step of an element-wise pass
    batch: int  # images in a forward pass
    matched: int  # images compared with their candidates at once


# A CPU tile stays under 32 MiB, above which malloc maps fresh pages for every one.
_CPU = Tiling(shard=2**27, shard_rows=2**18, slab=2**14, scores=7 * 2**20, values=2**18, batch=8, matched=32)
_CUDA = Tiling(shard=2**31, shard_rows=2**21, slab=2**21, scores=2**27, values=2**26, batch=256, matched=2048)


def tiling(device: torch.device) -> Tiling:
    return _CUDA if device.type == "cuda" else _CPU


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
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {str(chosen)!r} was asked for, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def fits_on(device: torch.device, size: int) -> bool:
    """Whether `size` bytes can live on the device and leave room to work, and to train."""
    if device.type != "cuda":
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return size < (torch.cuda.mem_get_info(device)[0] + cached) // 4


@functools.cache
def cpu_has(*instructions: str) -> bool:
    """Whether this CPU has any of these instruction sets."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name, False) for name in instructions)


def inner_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.T`. On AMD's processors MKL leaves AVX-512 unused, where a 1 × 1 convolution is twice as fast."""
    if left.is_cpu and left.dtype == torch.float32 and cpu_has("avx512_f"):
        # Not conv2d, which takes another path on one thread, and so would round differently under torchrun.
        image, filters = left[None, None].permute(0, 3, 1, 2), right[:, :, None, None]
        return torch.mkldnn_convolution(image, filters, None, (0, 0), (1, 1), (1, 1), 1)[0, :, 0].T
    return left @ right.T


def network_dtype(device: torch.device) -> torch.dtype:
    """Half precision where the hardware computes it natively."""
    if device.type == "cuda":
        return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32
    return torch.bfloat16 if cpu_has("avx512_bf16", "amx_bf16") else torch.float32


@functools.cache
def jit_instructions() -> frozenset[str]:
    """The instruction sets that Numba compiles for here, by LLVM's names."""
    if not cpu_has("avx2"):
        return frozenset()
    try:
        import numba.core.codegen
    except ImportError:  # also when NumPy is newer than it supports
        return frozenset()

    config: Any = numba.config
    features = numba.core.codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+") and not config.DISABLE_JIT)


def has_vnni() -> bool:
    return not jit_instructions().isdisjoint(["avx512vnni", "avxvnni"])


def runs_numba(device: torch.device) -> bool:
    return device.type == "cpu" and "avx2" in jit_instructions()


def int16_pays(device: torch.device) -> bool:
    """Whether the int16 product outruns torch's best. AVX-512 without VNNI would only have it at half the width."""
    if not runs_numba(device) or cpu_has("amx_bf16"):
        return False
    return "avx512vnni" in jit_instructions() or not cpu_has("avx512_f")


@functools.cache
def runs_triton(device: torch.device) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    # Triton builds its launcher with a C compiler, which slim containers lack.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler and importlib.util.find_spec("triton"))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def decoding_processes(images: int, pixels: int) -> int:
    """Decoding a small image is mostly Python, so threads do not help. Large ones cost too much to send back."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    worth_it = pixels <= 128 * 128 and usable_cores() >= 2 and images >= 8192
    return min(8, max(2, usable_cores() - 2)) if can_fork and worth_it else 0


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
        cuda, mkldnn = (backends.cudnn, backends.cuda.matmul, backends.cudnn.conv), backends.mkldnn
        for level in (*cuda, mkldnn.matmul, mkldnn.conv):
            if level.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, level, "fp32_precision", level.fp32_precision)
                level.fp32_precision = "ieee"
        yield
