"""Shares work among the processes (ranks) of a torch.distributed job.

Work is shared only inside `together()`, so a call that one rank makes alone never waits for the others.
"""

import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gpucopy.errors import GpucopyError, brief

# A rank whose images were cached may wait for hours for one that must embed its own.
TIMEOUT = timedelta(hours=24)
BROADCAST_ELEMENTS = 2**26  # bounds the buffer that a broadcast needs on the GPU

Result = TypeVar("Result")

_current_group: ContextVar[Any] = ContextVar("group", default=None)
_patient_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by the job's default group


@contextmanager
def together(sharing: bool = True, group: Any = None) -> Iterator[None]:
    """Every rank of `group`, by default every rank of the job, must enter this block and make the same calls in it.

    With `sharing` false, or outside a distributed job, the process works as if it were the only one.
    """
    if not (sharing and dist.is_available() and dist.is_initialized()):
        group = None
    elif group is None:
        group = _patient_group()
    token = _current_group.set(group)
    try:
        yield
    finally:
        _current_group.reset(token)


def _patient_group() -> Any:
    """All ranks, in a group of our own: the trainer's group would time out after 10 or 30 minutes."""
    world = dist.group.WORLD
    if world not in _patient_groups:
        _patient_groups[world] = dist.new_group(timeout=TIMEOUT)
    return _patient_groups[world]


def process_group() -> Any:
    """The group that shares the current work; None when this process works alone."""
    return _current_group.get()


def rank() -> int:
    return 0 if process_group() is None else dist.get_rank(process_group())


def size() -> int:
    return 1 if process_group() is None else dist.get_world_size(process_group())


def share(count: int) -> slice:
    """This rank's consecutive part of `count` items."""
    return slice(count * rank() // size(), count * (rank() + 1) // size())


def gather_objects(value: Any) -> list[Any]:
    """Every rank's small Python value, in rank order."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group=process_group())
    return values


def wait_for_all() -> None:
    gather_objects(None)


@contextmanager
def failing_together() -> Iterator[None]:
    """Surrounds work that each rank does alone. All wait for it, and if one raises an error, all do."""
    own_error: Exception | None = None
    try:
        with together(False):
            yield
    except Exception as error:
        own_error = error

    sent_error = own_error
    if own_error and not isinstance(own_error, GpucopyError):  # another library's error may not survive pickling
        sent_error = GpucopyError(f"rank {rank()}: {brief(own_error)}")
    for sender, received in enumerate(gather_objects(sent_error)):
        if received:
            raise own_error if own_error and sender == rank() else received


def download_once(load: Callable[[], Result]) -> Result:
    """Call `load`, which downloads what it does not find on disk, on every rank, but never on two that lack it.

    Rank 0 goes first. The first rank of each other machine follows, in case its disk is its own. The rest go last.
    """
    hosts = gather_objects(socket.gethostname())
    first_ranks = sorted({hosts.index(host) for host in hosts})
    other_ranks = [each for each in range(size()) if each not in first_ranks]
    for loading_ranks in first_ranks[:1], first_ranks[1:], other_ranks:
        loads_now = rank() in loading_ranks
        with failing_together():
            if loads_now:
                result = load()
    return result


def gather(rows: Tensor) -> Tensor:
    """Every rank's rows, in rank order. The counts may differ, and a rank with none may give any empty tensor."""
    if size() == 1:
        return rows
    layouts = gather_objects((rows.shape, rows.dtype))
    counts = [shape[0] for shape, _ in layouts]
    shape, dtype = layouts[counts.index(max(counts))]
    whole = torch.empty((sum(counts), *shape[1:]), dtype=dtype, device=rows.device)
    for sender, part in enumerate(whole.split(counts)):
        if not part.numel():
            continue
        if sender == rank():
            part.copy_(rows)
        _broadcast(part, sender)
    return whole


def _broadcast(tensor: Tensor, sender: int) -> None:
    """In place, wherever the contiguous `tensor` lies. NCCL sends only from a GPU."""
    group = process_group()
    device = torch.device("cuda" if "nccl" in dist.get_backend(group) else "cpu")
    for piece in tensor.view(-1).split(BROADCAST_ELEMENTS):
        buffer = piece.to(device)
        dist.broadcast(buffer, group=group, group_src=sender)
        piece.copy_(buffer)


def gather_named(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """`gather` for each name that any rank has."""
    names = sorted({name for own_names in gather_objects(list(tensors)) for name in own_names})
    nothing = torch.empty(0, device=device)
    return {name: gather(tensors.get(name, nothing)) for name in names}
