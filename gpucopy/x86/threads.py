"""Runs tasks on torch's own threads. Those spin for milliseconds after any operation, and would slow new ones."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from gpucopy.features import slabs

PIECE = 2  # images, which share the Python between two kernels

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # Windows gets threads of its own
_this_thread = threading.local()


def available() -> int:
    """Within a task, its own thread only. torch's operations keep to that too."""
    return 1 if getattr(_this_thread, "is_busy", False) else torch.get_num_threads()


def share(work: Callable[[slice], None], count: int) -> None:
    """`count` like things, in one stretch for each thread."""
    threads = available()
    run(work, slabs(count, -(-count // threads)), threads)


def map_pieces(network: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """Each thread takes its own pieces through the whole network, so that none waits for another after every layer."""
    threads = available()
    if len(batch) < threads or _openmp is None:  # torch would start threads within each of ours
        return network(batch)
    pieces = list(batch.split(min(PIECE, len(batch) // threads)))

    def work(number: int) -> None:
        pieces[number] = network(pieces[number])

    run(work, range(len(pieces)), threads)
    return torch.cat(pieces)


def run(work: Callable[[Any], None], tasks: Sequence[Any], threads: int) -> None:
    waiting = iter(tasks)
    failures: list[BaseException] = []

    def drain(_: object = None) -> None:
        was_busy, _this_thread.is_busy = getattr(_this_thread, "is_busy", False), True
        try:
            for task in waiting:
                if not failures:
                    work(task)
        except BaseException as failure:  # Ctrl-C too, which cannot pass through C
            failures.append(failure)
        finally:
            _this_thread.is_busy = was_busy

    if threads > 1 and _openmp:
        _openmp(_Callback(drain), None, threads, 0)
    elif threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(drain, range(threads))
    drain()  # all the work on one thread; else what an interrupt kept from starting
    if failures:
        raise failures[0]
