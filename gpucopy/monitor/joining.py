"""Joins sets of embedded images that were made batch by batch, and on several ranks."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gpucopy import distributed
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.shares import gathered, join_tables


def join_lists(own: Iterable[Any]) -> list[Any]:
    """Every rank's items, in rank order. Every rank must call it."""
    return list(itertools.chain.from_iterable(distributed.gather_objects(list(own))))


def join_embedded(own_parts: list[Embedded]) -> Embedded:
    """All ranks' parts as one set on the host, in rank order. Every rank must call it, and one must have a part."""
    return gathered(join_in_place(own_parts))


def join_in_place(own_parts: list[Embedded]) -> Embedded:
    """Likewise, but each part stays on its rank."""
    pieces: dict[str, list[Tensor]] = collections.defaultdict(list)
    own_headers = []
    for part in own_parts:
        tensors, header = part.pack()
        own_headers.append(header)
        for name, tensor in tensors.items():
            pieces[name].append(tensor)

    own_tensors = {name: torch.cat([piece.cpu() for piece in each]) for name, each in pieces.items()}
    tables = join_tables(own_tensors, distributed.current())
    headers = join_lists(own_headers)
    names = [name for header in headers for name in header["names"]]
    skipped = {name: reason for header in headers for name, reason in header["skipped"].items()}
    return Embedded.unpack(tables, headers[0] | {"names": names, "skipped": skipped, "positions": None})
