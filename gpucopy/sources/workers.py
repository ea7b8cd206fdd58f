"""Runs jobs ahead of their consumer on other cores, and returns the results in order."""

import collections
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpucopy.hardware import usable_cores

MAX_WORKERS = 16
JOBS_PER_WORKER = 3  # in flight: one running, and enough waiting to cover the consumer's pauses
IMAGES_PER_PROCESS = 256  # fewer are decoded in less time than it takes to fork


class Workers:
    """A first-in, first-out queue of running jobs.

    Threads take turns in Python's interpreter, which limits them to a few cores' worth of decoding. So when there are
    many files to decode, the workers are forked processes, on systems where that is safe.
    """

    def __init__(self, file_count: int) -> None:
        count = min(usable_cores(), MAX_WORKERS)
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        self._capacity = JOBS_PER_WORKER * count
        self._pending: collections.deque[Future[Any]] = collections.deque()
        self._result_files: collections.deque[int] = collections.deque()
        self._pool: Executor
        if can_fork and file_count >= IMAGES_PER_PROCESS * count:
            # Results come back in files that lie in memory: pipes are slow, and containers keep /dev/shm small.
            self._result_files.extend(os.memfd_create("gpucopy") for _ in range(self._capacity))
            self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_process)
        else:
            self._pool = ThreadPoolExecutor(count)

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def is_full(self) -> bool:
        return len(self._pending) == self._capacity

    def put(self, work: Callable[[], Any]) -> None:
        """Start a job, which must be picklable. The queue must not be full."""
        if not self._result_files:
            self._pending.append(self._pool.submit(work))
            return
        self._result_files.rotate()  # to the one that was used longest ago, whose result has been taken
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
            self._pending.append(self._pool.submit(_run_into_file, work, self._result_files[0]))

    def get(self) -> Any:
        """The oldest job's result."""
        result = self._pending.popleft().result()
        return _read_result(result) if self._result_files else result

    def map(self, works: Iterable[Callable[[], Any]]) -> Iterator[Any]:
        for work in works:
            if self.is_full:
                yield self.get()
            self.put(work)
        while self._pending:
            yield self.get()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        while self._result_files:
            os.close(self._result_files.pop())


def _start_process() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not a trainer's handler, which would save a checkpoint
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run_into_file(work: Callable[[], Any], result_file: int) -> int:
    with os.fdopen(result_file, "wb", closefd=False) as file:
        file.seek(0)
        pickler = pickle.Pickler(file, protocol=5)
        pickler.dispatch_table = {Tensor: _as_array}
        pickler.dump(work())
    return result_file


def _read_result(result_file: int) -> Any:
    with os.fdopen(result_file, "rb", closefd=False) as file:
        file.seek(0)
        return pickle.load(file)  # written by our own child process


def _as_array(tensor: Tensor) -> Any:
    """Pickle writes a contiguous array without copying it, so the axes travel in their order in memory."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return _as_tensor, (tensor.permute(order).numpy(), np.argsort(order).tolist())


def _as_tensor(array: np.ndarray, axes: list[int]) -> Tensor:
    return torch.from_numpy(array.transpose(axes))
