"""Which screens each back end uses for a job."""

from typing import get_args

import torch

from gpucopy import hardware
from gpucopy.search import int8, subspace
from gpucopy.search.libraries import CdistScreen, FaissScreen, TreeScreen, import_faiss
from gpucopy.search.screens import Float32Screen, Screen
from gpucopy.search.tensor_cores import TensorCoreScreen
from gpucopy.settings import Backend, check_choice


def check_backend(backend: str, device: torch.device) -> None:
    check_choice("backend", backend, get_args(Backend))
    if backend == "faiss":
        import_faiss(device)


def choose_screens(backend: str, device: torch.device, queries: int, shape: torch.Size, k: int) -> list[type[Screen]]:
    """The screens to try before float64, coarsest first. A ball test has k = 0, and cannot use a ranking."""
    (width, dimensions), on_cpu = shape, device.type == "cpu"
    if k and backend == "cdist":
        return [CdistScreen]
    if k and backend == "faiss" and (on_cpu or k + FaissScreen.SPARE <= FaissScreen.GPU_MAX_RANKS):
        return [FaissScreen]
    if hardware.runs_triton(device) and width >= 8 * TensorCoreScreen.GROUP * (k or 1) and dimensions >= 16:
        return [TensorCoreScreen, Float32Screen]
    fuses = hardware.runs_numba(device) and int8.pays(width, dimensions, k)
    if on_cpu and k and dimensions <= 6 and min(queries, width) >= (4096 if fuses else 256):
        return [TreeScreen]
    if fuses:
        large = subspace.worth_a_trial(queries, width, dimensions)
        return [int8.ProjectedScreen if large else int8.Int8Screen, Float32Screen]
    return [Float32Screen]


def is_one_call(backend: str, device: torch.device, queries: int, shape: torch.Size, k: int) -> bool:
    """Whether the int8 kernel alone would do this search within a second or so."""
    is_short = backend == "auto" and queries > 0 and (queries + 64) * shape[0] * (shape[1] + 64) < 2**37
    return is_short and choose_screens(backend, device, queries, shape, k)[0] is int8.Int8Screen
