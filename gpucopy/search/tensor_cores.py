"""The tuned screen on CUDA: a float16 product fused with its reduction, so that scores never reach memory."""

import math

import torch
from torch import Tensor

from gpucopy.features import slabs
from gpucopy.search.job import Job, Shard
from gpucopy.search.margin import Margin, Rounded, RoundedMargin, WorstRow
from gpucopy.search.screens import TiledScreen, Tiles
from gpucopy.search.tiles import GroupTile


class TensorCoreScreen(TiledScreen):
    GROUP = 128
    TAGGING = GROUP * 2.0**-23  # the member's number overwrites a score's last bits

    def __init__(self, shard: Shard, job: Job) -> None:
        super().__init__(shard, job)
        low, high = torch.aminmax(shard.rows)
        self.scale = 2.0 ** min(60, 14 - math.frexp(float(high - low))[1])
        # A piece at a time, so that no centred copy has the size of the shard.
        rows = Rounded(*(part.new_empty((self.width, *part.shape[1:])) for part in self._round(shard.rows[:1])))
        for piece in slabs(self.width, max(1, self.sizes.values // self.dimensions)):
            for whole, part in zip(rows, self._round(shard.rows[piece]), strict=True):
                whole[piece] = part
        self.values, self.squares, self.worst = rows.values, rows.norms.square(), WorstRow.of(rows)

    @property
    def block(self) -> int:
        return self.sizes.scores * (self.GROUP // 2) // self.width

    def budget(self, width: int, k: int) -> int:
        return super().budget(width, k) + (k + 2) * self.GROUP

    def _round(self, points: Tensor) -> Rounded:
        from gpucopy.search import kernels

        values, norms, errors = kernels.round_to_half(self.shard.centred(points), self.scale)
        return Rounded(values, norms, errors + 4 * torch.finfo(errors.dtype).eps * (norms + errors))

    def scan(self, queries: Tensor, k: int) -> tuple[Margin, Tiles]:
        from gpucopy.search import kernels

        rounded = self._round(queries)
        minima = kernels.group_minima(rounded.values, self.values, self.squares, -2 / self.scale**2, self.GROUP)
        margin = RoundedMargin(rounded, self.worst, self.dimensions, self.TAGGING)
        return margin, iter([(0, GroupTile(*minima, self.GROUP, self.width))])
