"""Which screens each back end uses for a job."""

from typing import get_args

import torch

from gpucopy import hardware
from gpucopy.search import int8
from gpucopy.search.libraries import CdistScreen, FaissScreen, TreeScreen, import_faiss
from gpucopy.search.screens import Float32Screen, Screen, TensorCoreScreen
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
    if on_cpu and k and dimensions <= 6 and min(queries, width) >= 256:
        return [TreeScreen]
    if on_cpu and int8.can_screen(width, dimensions, k) and int8.pays(queries, width, dimensions, k):
        return [int8.Int8Screen, Float32Screen]
    return [Float32Screen]
