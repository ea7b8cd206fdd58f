"""Runs tasks on torch's own threads. Those spin for milliseconds after any operation, and would slow new ones."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
ARE_TORCHS = _openmp is not None  # not on Windows, which gets threads of its own
_this_thread = threading.local()


def available() -> int:
    """Within a task, its own thread only. torch's operations keep to that too."""
    return 1 if getattr(_this_thread, "is_busy", False) else torch.get_num_threads()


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
