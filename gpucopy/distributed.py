"""Sharing work among the processes of a torch.distributed job.

Work is shared only inside `together()`, so a call that one rank makes alone never waits for the others.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpucopy.errors import GpucopyError, brief

_sharing = ContextVar("sharing", default=False)


@contextmanager
def together(sharing: bool = True) -> Iterator[None]:
    """Every rank must enter this block and make the same calls in it, on the same data."""
    token = _sharing.set(sharing and dist.is_available() and dist.is_initialized())
    try:
        yield
    finally:
        _sharing.reset(token)


def rank() -> int:
    return dist.get_rank() if _sharing.get() else 0


def size() -> int:
    return dist.get_world_size() if _sharing.get() else 1


def share(count: int) -> slice:
    """This rank's consecutive part of `count` items."""
    return slice(count * rank() // size(), count * (rank() + 1) // size())


def gather_objects(value: Any) -> list[Any]:
    """Every rank's small Python value, in rank order."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """Around work that each rank does alone: if any raises, all do, and so they stay in step."""
    failure: Exception | None = None
    try:
        with together(False):
            yield
    except Exception as error:
        failure = error
    foreign = failure and not isinstance(failure, GpucopyError)  # it may not survive pickling
    failures = gather_objects(GpucopyError(f"rank {rank()}: {brief(failure)}") if failure and foreign else failure)
    for sender, sent in enumerate(failures):
        if sent:
            raise failure if failure and sender == rank() else sent


def gather(rows: Tensor) -> Tensor:
    """Every rank's rows, in rank order. The counts may differ, and a rank with none may give any empty tensor."""
    if size() == 1:
        return rows
    layouts = gather_objects((rows.shape, rows.dtype))
    shape, dtype = max(layouts, key=lambda layout: layout[0][0])
    counts = [layout[0][0] for layout in layouts]
    whole = torch.empty((sum(counts), *shape[1:]), dtype=dtype, device=rows.device)
    wire = torch.device("cuda" if "nccl" in dist.get_backend() else "cpu")
    for sender, part in enumerate(whole.split(counts)):
        if sender == rank() and len(part):
            part.copy_(rows)
        for piece in part.view(-1).split(2**26):
            if len(piece):
                sent = piece.to(wire)
                dist.broadcast(sent, sender)
                piece.copy_(sent)
    return whole


def gather_named(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """`gather` for each name that any rank has."""
    names = sorted({name for own in gather_objects(list(tensors)) for name in own})
    nothing = torch.empty(0, device=device)
    return {name: gather(tensors.get(name, nothing)) for name in names}
