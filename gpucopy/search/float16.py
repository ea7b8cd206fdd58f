"""The filter on CUDA: a float16 product on tensor cores, fused with its selection."""

import math

import torch
from torch import Tensor

from gpucopy.features import split_evenly
from gpucopy.hardware import Tiling
from gpucopy.kernels import cuda
from gpucopy.search.bounds import ErrorBound, LargestError, Rounded, RoundingBound
from gpucopy.search.filters import TiledFilter, Tiles
from gpucopy.search.records import Shard
from gpucopy.search.tiles import GroupTile

GROUP_SIZE = 128
TAGGING_NOISE = GROUP_SIZE * 2.0**-23  # the kernel writes a member's number over its score's last bits


class Float16Filter(TiledFilter):
    @staticmethod
    def suits(row_count: int, dimensions: int, k: int) -> bool:
        """With fewer than 8 groups for each neighbour, too many neighbours would share a group."""
        return row_count >= 8 * GROUP_SIZE * max(k, 1) and dimensions >= 16

    def __init__(self, shard: Shard, sizes: Tiling) -> None:
        super().__init__(shard, sizes)
        # A power of two, which is exact, brings the centred rows to within 2¹⁴. float16 ends at 2¹⁶.
        low, high = torch.aminmax(shard.rows)
        _, range_exponent = math.frexp(float(high - low))
        self.scale = 2.0 ** min(60, 14 - range_exponent)

        # A part at a time, so that no centred copy has the size of the shard.
        one_row = self._round(shard.rows[:1])
        rounded = Rounded(*(field.new_empty((self.row_count, *field.shape[1:])) for field in one_row))
        for rows in split_evenly(self.row_count, max(1, sizes.values // self.dimensions)):
            for whole, part in zip(rounded, self._round(shard.rows[rows]), strict=True):
                whole[rows] = part
        self.values = rounded.values
        self.squares = rounded.norms.square()
        self.row_error = LargestError.of(rounded)

    @property
    def queries_at_once(self) -> int:
        scores_per_query = 2 * math.ceil(self.row_count / GROUP_SIZE)
        return self.sizes.scores // scores_per_query

    def budget(self, width: int, k: int) -> int:
        """A group with two candidates is listed whole, so there is room for a few such groups."""
        return super().budget(width, k) + (k + 2) * GROUP_SIZE

    def score(self, points: Tensor, k: int) -> tuple[ErrorBound, Tiles]:
        rounded = self._round(points)
        lowest, second = cuda.group_minima(rounded.values, self.values, self.squares, -2 / self.scale**2, GROUP_SIZE)
        bound = RoundingBound(rounded, self.row_error, self.dimensions, TAGGING_NOISE)
        return bound, iter([(0, GroupTile(lowest, second, GROUP_SIZE, self.row_count))])

    def _round(self, points: Tensor) -> Rounded:
        values, norms, errors = cuda.round_to_half(self.shard.centred(points), self.scale)
        centring_errors = 4 * torch.finfo(errors.dtype).eps * (norms + errors)
        return Rounded(values, norms, errors + centring_errors)
