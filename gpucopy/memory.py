"""Going on with smaller pieces of work when memory runs out."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from gpucopy.hardware import halved_tiling

Result = TypeVar("Result")

MAX_HALVINGS = 10  # with a thousandth of the usual sizes, it is not the work that fills the memory

# Only torch's own allocator raises OutOfMemoryError. CUDA, cuBLAS, cuDNN, TorchScript and FAISS raise RuntimeError.
_MESSAGES = re.compile("out of memory|alloc(ation)?[ _]fail|can't allocate memory", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and _MESSAGES.search(str(error)) is not None


def in_batches(work: Callable[[slice], Result], count: int, size: int) -> Iterator[Result]:
    """Yield `work(rows)` for consecutive slices of range(count), of at most `size` rows.

    The size halves whenever memory runs out, and those rows are tried again, so `work` must be safe to repeat.

    >>> list(in_batches(lambda rows: "abcde"[rows], count=5, size=2))
    ['ab', 'cd', 'e']
    """
    start = 0
    while start < count:
        stop = min(start + size, count)
        try:
            result = work(slice(start, stop))
        except Exception as error:
            if not is_out_of_memory(error) or stop - start == 1:
                raise
            size = (stop - start) // 2
        else:
            yield result
            start = stop


def retry_smaller(work: Callable[[], Result]) -> Result:
    """Return `work()`. Whenever it runs out of memory, it starts again with every size in `tiling` halved.

    `work` must be safe to repeat. It must not wait for other ranks, since one rank may repeat it alone.
    """
    halvings = 0
    while True:
        try:
            with halved_tiling(halvings):
                return work()
        except Exception as error:
            if not is_out_of_memory(error) or halvings == MAX_HALVINGS:
                raise
        halvings += 1
