"""Finds rows that are repeated exactly, as when a fine-tuning set lists each image many times."""

import torch
from torch import Tensor

from gpucopy.distributed.sharded import Sharded
from gpucopy.features import map_rows
from gpucopy.hardware import tiling


def first_equal_rows(table: Sharded, device: torch.device) -> Tensor:
    """(n,): for each row, the first that equals it. Rows count as equal if a 64-bit linear hash of their bits is."""
    word_count = table.own.shape[1:].numel() * table.own.element_size() // 4
    odd_weights = torch.randint(2**62, (word_count,), generator=torch.Generator().manual_seed(0)) | 1
    odd_weights = odd_weights.to(device)

    def hash_rows(part: Tensor) -> Tensor:
        aligned = part.flatten(1).to(device, copy=True)  # bytes that are mapped from a file may start anywhere
        return (aligned.view(torch.int32) * odd_weights).sum(1)

    own_hashes = map_rows(hash_rows, table.own, max(1, tiling(device).values // word_count))
    hashes = table.with_own(own_hashes).whole().to(device)

    groups = hashes.unique(return_inverse=True)[1]
    rows = torch.arange(len(table), device=device)
    return rows.scatter_reduce(0, groups, rows, "amin", include_self=False)[groups]
