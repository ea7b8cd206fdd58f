"""Finds rows that are repeated exactly, as when a fine-tuning set lists each image many times."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpucopy.features import map_rows
from gpucopy.hardware import tiling


class Repeats(NamedTuple):
    first: Tensor  # for each row, the first that equals it
    last: Tensor


def find_repeats(tables: list[Tensor], device: torch.device) -> Repeats:
    """Rows count as equal if a 64-bit hash of their bits in all the tables is."""
    generator = torch.Generator().manual_seed(0)
    keys = torch.stack([_hashes(table, generator, device) for table in tables]).sum(0)
    groups, rows = keys.unique(return_inverse=True)[1], torch.arange(len(keys), device=device)
    return Repeats(*(rows.scatter_reduce(0, groups, rows, end, include_self=False)[groups] for end in ("amin", "amax")))


def _hashes(table: Tensor, generator: torch.Generator, device: torch.device) -> Tensor:
    words = table.contiguous().flatten(1).view(torch.int32)
    weights = (torch.randint(2**62, words.shape[1:], generator=generator) | 1).to(device)
    step = max(1, tiling(device).values // len(weights))
    return map_rows(lambda part: (part.to(device) * weights).sum(1), words, step)
