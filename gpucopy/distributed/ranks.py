"""A group of torch.distributed processes (ranks), and the collectives that gpucopy uses on it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BROADCAST_ELEMENTS = 2**26  # bounds the buffer that a broadcast needs on the GPU


@dataclass(frozen=True)
class Ranks:
    """Without a `group`, this process is the only rank, and each collective returns what it is given.

    A tensor may lie on any device, and its result comes back there.
    """

    group: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    @property
    def _device(self) -> torch.device:
        """NCCL sends only from a GPU."""
        return torch.device("cuda" if "nccl" in dist.get_backend(self.group) else "cpu")

    def share(self, count: int) -> slice:
        """This rank's consecutive part of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def share_blocks(self, count: int, size: int) -> list[slice]:
        """This rank's consecutive blocks of `size` among `count` items.

        Every rank gets as many blocks, so that each block may hold a collective. Those past the end are empty.
        """
        blocks_each = math.ceil(count / (size * self.size))
        numbers = range(self.rank * blocks_each, (self.rank + 1) * blocks_each)
        return [slice(number * size, (number + 1) * size) for number in numbers]

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's small Python value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in rank order. Their numbers may differ."""
        if self.size == 1:
            return rows
        counts = self.gather_objects(len(rows))
        whole = rows.new_empty((sum(counts), *rows.shape[1:]))
        for sender, part in enumerate(whole.split(counts)):
            if sender == self.rank:
                part.copy_(rows)
            self._broadcast(part, sender)
        return whole

    def first(self, values: Tensor) -> Tensor:
        """Rank 0's values. What each rank computes by itself can differ from one machine to another."""
        if self.size > 1:
            values = values.clone(memory_format=torch.contiguous_format)
            self._broadcast(values, sender=0)
        return values

    def sum(self, values: Tensor) -> Tensor:
        return self._reduce(values, "SUM")

    def minimum(self, values: Tensor) -> Tensor:
        return self._reduce(values, "MIN")

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """All to all: rank r gets the next `sent[r]` of these rows, and gives `received[r]` rows of the result."""
        if self.size == 1:
            return rows
        # As bytes, since the back ends differ in the types that they take.
        row_bytes = math.prod(rows.shape[1:]) * rows.element_size()
        outgoing = rows.to(self._device).contiguous().view(-1).view(torch.uint8)
        result = torch.empty((sum(received), *rows.shape[1:]), dtype=rows.dtype, device=self._device)
        sent_bytes, received_bytes = ([count * row_bytes for count in counts] for counts in (sent, received))
        dist.all_to_all_single(result.view(-1).view(torch.uint8), outgoing, received_bytes, sent_bytes, self.group)
        return result.to(rows.device)

    def _reduce(self, values: Tensor, operation: str) -> Tensor:
        if self.size == 1:
            return values
        buffer = values.to(self._device, copy=True).contiguous()
        dist.all_reduce(buffer, getattr(dist.ReduceOp, operation), self.group)
        return buffer.to(values.device)

    def _broadcast(self, tensor: Tensor, sender: int) -> None:
        """In place, in a contiguous tensor."""
        if not tensor.numel():
            return
        for piece in tensor.view(-1).split(BROADCAST_ELEMENTS):
            buffer = piece.to(self._device)
            dist.broadcast(buffer, group=self.group, group_src=sender)
            piece.copy_(buffer)


ALONE = Ranks()
