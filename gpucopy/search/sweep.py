"""One pass of some queries over a database: shard by shard, and within a shard through ever more precise filters."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpucopy.features import magnitude, split_evenly
from gpucopy.hardware import tiling
from gpucopy.kernels.fallback import KernelError
from gpucopy.memory import MAX_HALVINGS, is_out_of_memory
from gpucopy.search.backends import choose_filters
from gpucopy.search.filters import Filter, Float64Filter
from gpucopy.search.records import FLOAT32_MAGNITUDE, Queries, Shard

STREAMED_SHARE = 16  # a shard that is copied from the host is this many times smaller than one that lies on the device
FLOAT64_SHARE = 32  # likewise, for a shard that is copied in float64

# The positions of a block of queries, their `Ranking` (or `Members`, if k is 0), and the row that its rows count from.
Answers = Iterator[tuple[Tensor, Any, int]]


@dataclass
class Prepared:
    """What later sweeps over the same database can use again, by a shard's first and last rows."""

    shards: dict[tuple[int, int], Shard] = field(default_factory=dict)
    filters: dict[tuple[int, int, type[Filter]], Filter] = field(default_factory=dict)

    def clear(self) -> None:
        self.shards.clear()
        self.filters.clear()


class Sweep:
    """Yields one answer for every query and every range of rows. For each query, the ranges come in rising order."""

    def __init__(self, database: Tensor, queries: Queries, backend: str, prepared: Prepared) -> None:
        self.database = database
        self.queries = queries
        self.backend = backend
        self.prepared = prepared
        self.device = queries.radii.device
        self.queries_suit_float32 = not len(queries.points) or magnitude(queries.points) <= FLOAT32_MAGNITUDE
        self.sizes = tiling(self.device)
        self.halvings = 0  # how often memory has run out

    def __iter__(self) -> Answers:
        if len(self.queries.points) and len(self.database):
            everything = torch.ones_like(self.queries.radii, dtype=torch.bool)
            yield from self._sweep(slice(0, len(self.database)), everything)

    def _sweep(self, rows: slice, is_pending: Tensor, in_float64: bool = False) -> Answers:
        """Answer the queries in the mask `is_pending` (m,) on these rows. The mask is used up."""
        shards = split_evenly(rows.stop - rows.start, self._shard_rows(in_float64))
        if len(shards) > 1:
            for shard in shards:
                shard_rows = slice(rows.start + shard.start, rows.start + shard.stop)
                yield from self._sweep(shard_rows, is_pending.clone(), in_float64)
            return

        try:
            yield from self._sweep_shard(rows, is_pending, in_float64)
        except Exception as error:
            if not is_out_of_memory(error) or self.halvings == MAX_HALVINGS:
                raise
            self.prepared.clear()
            self.sizes = self.sizes.halved()
            self.halvings += 1
        else:
            in_float64 = True  # for whatever overflowed every filter
        if is_pending.any():
            yield from self._sweep(rows, is_pending, in_float64)

    def _shard_rows(self, in_float64: bool) -> int:
        dimensions = self.database.shape[1]
        if in_float64:
            return min(self.sizes.tile_rows, self.sizes.shard_values // FLOAT64_SHARE // dimensions + 1)
        is_streamed = self.database.device != self.device
        values = self.sizes.shard_values // (STREAMED_SHARE if is_streamed else 1)
        return min(self.sizes.shard_rows, values // dimensions + 1)

    def _sweep_shard(self, rows: slice, is_pending: Tensor, in_float64: bool) -> Answers:
        """It clears `is_pending` as it yields, so that another attempt goes on where this one stopped."""
        if in_float64:
            shard = Shard.of(self.database[rows].to(self.device))
            yield from self._apply(Float64Filter(shard, self.sizes), rows.start, is_pending)
            return
        shard = self._shard(rows)
        if not (self.queries_suit_float32 and shard.suits_float32):
            return
        kinds = choose_filters(self.backend, shard.rows, len(is_pending), self.queries.k)
        for kind in kinds:
            if is_pending.any():
                with suppress(KernelError):  # the next filter takes over
                    yield from self._apply(self._filter(kind, shard, rows, kind is kinds[0]), rows.start, is_pending)

    def _shard(self, rows: slice) -> Shard:
        key = rows.start, rows.stop
        shard = self.prepared.shards.get(key) or Shard.of(self.database[rows].to(self.device))
        if self._may_keep():
            self.prepared.shards[key] = shard
        return shard

    def _filter(self, kind: type[Filter], shard: Shard, rows: slice, is_first_choice: bool) -> Filter:
        """From an earlier sweep if it was kept, or else built now."""
        key = rows.start, rows.stop, kind
        built = self.prepared.filters.get(key) or kind(shard, self.sizes)
        is_affordable = not built.copies_rows or len(shard.rows) == len(self.database)
        if self._may_keep() and is_first_choice and built.may_be_kept and is_affordable:
            self.prepared.filters[key] = built
        return built

    def _may_keep(self) -> bool:
        return self.database.device == self.device and not self.halvings

    def _apply(self, chosen: Filter, first_row: int, is_pending: Tensor) -> Answers:
        """Offer the pending queries to one filter, block by block. Those that overflow stay pending."""
        values_per_query = 4 * self.queries.k + chosen.dimensions
        block_size = max(1, min(chosen.queries_at_once, self.sizes.scores // values_per_query))
        pending = is_pending.nonzero()[:, 0]
        for positions in pending.tensor_split(math.ceil(len(pending) / block_size)):
            block = self.queries.select(positions)
            answer = chosen.nearest(block) if block.k else chosen.members(block)
            is_pending[positions] = answer.overflowed
            yield positions, answer, first_row
            if 2 * answer.overflowed.sum() > len(positions):  # this filter is too coarse for this data
                return
