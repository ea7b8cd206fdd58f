"""A table whose rows are divided among ranks. One process is the case of a single rank."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpucopy.distributed.ranks import ALONE, Ranks

BLOCK_VALUES = 2**25  # the most values that a rank sends at once when a whole table is read


@dataclass(frozen=True, eq=False)
class Sharded:
    """Rows go by their numbers in the whole table. A rank may hold none.

    Every rank must call a method that says "Collective", in the same order, and never inside `retry_smaller` or
    `in_batches`, where one rank could repeat it alone. So must every rank call a function that is given a table.
    """

    own: Tensor  # this rank's rows, in the table's order
    holders: Tensor  # int32 (n,), on the host: the rank that holds each row
    ranks: Ranks

    @classmethod
    def of(cls, table: "Tensor | Sharded") -> "Sharded":
        """A plain tensor is a table that this process holds alone."""
        if isinstance(table, Sharded):
            return table
        return cls(table, torch.zeros(1, dtype=torch.int32, device="cpu").expand(len(table)), ALONE)

    @classmethod
    def join(cls, own: Tensor, ranks: Ranks) -> "Sharded":
        """Collective: the table of every rank's rows, in rank order."""
        counts = torch.tensor(ranks.gather_objects(len(own)), device="cpu")
        return cls(own, torch.repeat_interleave(counts).int(), ranks)

    def __len__(self) -> int:
        return len(self.holders)

    @functools.cached_property
    def own_rows(self) -> Tensor:
        """The numbers of this rank's rows, on the host."""
        return (self.holders == self.ranks.rank).nonzero()[:, 0]

    def with_own(self, own: Tensor, rows_each: int = 1) -> "Sharded":
        """The table of something that each rank has computed for each of its rows."""
        holders = self.holders if rows_each == 1 else self.holders.repeat_interleave(rows_each)
        return dataclasses.replace(self, own=own, holders=holders)

    def holds(self, rows: Tensor) -> Tensor:
        """bool, on the device of `rows`: which of them this rank holds."""
        return (self.holders[rows.cpu()] == self.ranks.rank).to(rows.device)

    def take_own(self, rows: Tensor) -> Tensor:
        """Rows that this rank holds."""
        places = rows if len(self.own) == len(self) else torch.searchsorted(self.own_rows, rows.cpu().contiguous())
        return self.own.index_select(0, places.to(self.own.device))

    def select(self, rows: Tensor) -> "Sharded":
        """The table of these rows, each of which stays on its rank."""
        return Sharded(self.take_own(rows[self.holds(rows)]), self.holders[rows.cpu()], self.ranks)

    def take(self, rows: Tensor) -> Tensor:
        """Collective: any rows, fetched from their holders to the device of `own`. Each rank may ask for others."""
        if self.ranks.size == 1:
            return self.take_own(rows)
        rows, ranks = rows.cpu(), self.ranks
        holders, by_holder = self.holders[rows].sort(stable=True)
        asked_counts = holders.bincount(minlength=ranks.size)  # of each rank, by this one
        one_each = [1] * ranks.size
        asked, owed = asked_counts.tolist(), ranks.exchange(asked_counts, one_each, one_each).tolist()
        owed_rows = ranks.exchange(rows[by_holder], asked, owed)
        received = ranks.exchange(self.take_own(owed_rows), owed, asked)
        return received[by_holder.argsort().to(received.device)]

    def blocks(self) -> Iterator[Tensor]:
        """Collective: all rows in order, a bounded number at a time. An empty table gives one empty block."""
        size = max(1, BLOCK_VALUES // (math.prod(self.own.shape[1:]) * self.ranks.size))
        if self.ranks.size == 1:
            return iter(self.own.split(size))
        return map(self.take, torch.arange(len(self), device="cpu").split(size))

    def whole(self) -> Tensor:
        """Collective: all rows. Several ranks put them together on the host."""
        if self.ranks.size == 1:
            return self.own
        whole = torch.empty((len(self), *self.own.shape[1:]), dtype=self.own.dtype, device="cpu")
        start = 0
        for block in self.blocks():
            whole[start : start + len(block)] = block
            start += len(block)
        return whole


Table = Tensor | Sharded
