"""Shares work among the processes (ranks) of a torch.distributed job.

Work is shared only inside `together()`, so a call that one rank makes alone never waits for the others. Front
ends ask `current()` for the ranks. The search, the statistics and the detector are given them, with their data.
"""

import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from gpucopy.distributed.ranks import Ranks
from gpucopy.errors import GpucopyError, brief

# A rank whose images were cached may wait for hours for one that must embed its own.
TIMEOUT = timedelta(hours=24)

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


def current() -> Ranks:
    """The ranks that share the current work."""
    return Ranks(_current_group.get())


def rank() -> int:
    return current().rank


def size() -> int:
    return current().size


def share(count: int) -> slice:
    return current().share(count)


def gather_objects(value: Any) -> list[Any]:
    return current().gather_objects(value)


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
