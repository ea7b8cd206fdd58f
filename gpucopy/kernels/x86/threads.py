"""Runs tasks on torch's own OpenMP threads. Those spin for milliseconds after any operation, and would slow others."""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from gpucopy.features import split_evenly

IMAGES_PER_TASK = 2  # they share the Python that runs between two kernels

# void GOMP_parallel(void (*function)(void *), void *data, unsigned threads, unsigned flags), from the libgomp that
# torch links. Windows has none, and gets a pool of Python's threads.
_openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_this_thread = threading.local()


def available() -> int:
    """How many threads to use. Within a task it is one, and torch's operations keep to that too."""
    return 1 if _is_in_task() else torch.get_num_threads()


def _is_in_task() -> bool:
    return getattr(_this_thread, "is_in_task", False)


def parallel_for(work: Callable[[slice], None], count: int) -> None:
    """Call `work` on one slice of range(count) in each thread."""
    threads = available()
    run(work, split_evenly(count, math.ceil(count / threads)), threads)


def map_images(network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """`network(images)`. Each thread takes its own images through every layer, so that none waits after a layer."""
    threads = available()
    if len(images) < threads or _openmp is None:  # without OpenMP, torch would start threads within each of ours
        return network(images)
    batches = list(images.split(min(IMAGES_PER_TASK, len(images) // threads)))

    def replace_by_result(number: int) -> None:
        batches[number] = network(batches[number])

    run(replace_by_result, range(len(batches)), threads)
    return torch.cat(batches)


def run(work: Callable[[Any], None], tasks: Sequence[Any], threads: int) -> None:
    """Call `work` on every task. The first failure stops the rest, and is raised here."""
    waiting = iter(tasks)
    failures: list[BaseException] = []

    def take_tasks(_: object = None) -> None:
        was_in_task = _is_in_task()
        _this_thread.is_in_task = True
        try:
            for task in waiting:
                if not failures:
                    work(task)
        except BaseException as failure:  # Ctrl-C too, which cannot pass through C
            failures.append(failure)
        finally:
            _this_thread.is_in_task = was_in_task

    if threads > 1 and _openmp:
        _openmp(_Callback(take_tasks), None, threads, 0)
    elif threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(take_tasks, range(threads))
    take_tasks()  # with one thread, all the work; otherwise whatever an interrupt kept from starting
    if failures:
        raise failures[0]
