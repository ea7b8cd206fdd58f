"""The tuned screen on a CPU: oneDNN's int8 product (AVX2, VNNI or AMX), then float32 on the pairs that pass."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from gpucopy import hardware
from gpucopy.features import map_rows
from gpucopy.search.margin import DiscountedMargin, Rounded
from gpucopy.search.screens import Float32Screen, Job, Screen, Shard, round_rows, slabs
from gpucopy.search.shortlist import Shortlist
from gpucopy.search.subspace import cheapest_axes, pair_cost
from gpucopy.search.tiles import Candidates, DenseTile, by_query, padded

MAX_DIMENSIONS = 2**16  # or a product could overflow int32
AS_FLOAT32: tuple = 1.0, 0, torch.float32, "none", [], ""  # the output's scale, zero point and type; no activation


def can_screen(width: int, dimensions: int, k: int) -> bool:
    """Every slab must have far more than k rows to pick the promising ones from."""
    slab = slabs(width, hardware.tiling(torch.device("cpu")).slab)[0].stop
    return bool(hardware.int8_query_levels()) and 32 <= dimensions <= MAX_DIMENSIONS and slab >= 32 * (k + 2)


def pays(queries: int, width: int, dimensions: int, k: int) -> bool:
    """Whether the faster product makes up for rounding and for the pairs to follow up, in float32 multiplications."""
    saved = queries * width * dimensions * (1 - 1 / hardware.int8_speedup())
    return saved > 150 * dimensions * (queries + width) + queries * (20 + 4 * k) * pair_cost(dimensions)


class _Slab(NamedTuple):
    start: int
    packed: Tensor
    factors: Tensor
    zero_points: Tensor
    squares: Tensor


class Int8Screen(Screen):
    """Rows have a scale each, and a block of queries has one.

    Where it pays, points are first projected on a few leading `axes`. That can only shorten a distance, so the
    bound still holds for the rows that it rules out.
    """

    PAIRS = 6000  # fewer wait for the next slab's: a round of refining has a fixed cost

    def __init__(self, shard: Shard, job: Job) -> None:
        super().__init__(shard, job)
        self.fine, self.axes = Float32Screen(shard, job), cheapest_axes(shard, job)
        self.copies_rows = self.fine.copies_rows
        self._slabs = [self._pack(rows) for rows in slabs(self.width, self.sizes.slab)]

    def _pack(self, rows: slice) -> _Slab:
        steps: list[Tensor] = []

        def rounding(points: Tensor) -> Rounded:
            projected, errors = self._project(points)
            steps.append(projected.abs().amax(1, keepdim=True).clamp_(min=1e-12) / 127)
            return _round(projected, errors, steps[-1], 0, torch.int8)

        rounded = round_rows(self.shard.rows[rows], rounding)
        count, kept = rounded.values.shape
        spare = padded(count) - count
        packed = torch.ops.onednn.qlinear_prepack(pad(rounded.values, (0, 0, 0, spare)), [self.block, kept])
        factors = -2 * pad(torch.cat(steps)[:, 0], (0, spare), value=1.0)
        squares = pad(DiscountedMargin.squares(rounded, self.dimensions), (0, spare), value=torch.inf)
        return _Slab(rows.start, packed, factors, torch.zeros_like(factors, dtype=torch.int64), squares)

    def _project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The points to round, and how far float32 may have moved them so far."""
        centred = self.shard.centred(points)
        errors = vector_norm(centred, dim=1) * (4 * torch.finfo(centred.dtype).eps)
        if self.axes is None:
            return centred, errors
        return centred @ self.axes, errors * (1 + self.dimensions * self.axes.shape[1] ** 0.5 / 4)

    def arrange(self, job: Job, positions: Tensor) -> Tensor:
        """By their largest coordinate, so that the queries in a block suit one scale."""
        if len(positions) <= self.block:
            return positions
        step = max(1, self.sizes.values // self.dimensions)
        peaks = map_rows(lambda part: self._project(job.part(part).queries)[0].abs_().amax(1), positions, step)
        return positions[peaks.argsort()]

    def propose(self, job: Job) -> Shortlist:
        projected, errors = self._project(job.queries)
        top = hardware.int8_query_levels()
        step = float(projected.abs().amax().clamp(min=1e-12) / top)
        rounded = _round(projected, errors, step, top + 1, torch.uint8)
        coarse, (moved, fine) = DiscountedMargin(rounded, self.dimensions), self.fine.prepare(job.queries)
        shortlist, waiting = Shortlist(fine, job.radii, job.k), []
        limits, followed = shortlist.limits(coarse), torch.zeros_like(job.radii, dtype=torch.int64)
        # A query with more pairs than this is cheaper to screen again in float32.
        budget = self.width * self.dimensions // pair_cost(self.dimensions) + 12 * job.k + 48
        for start, *weights in self._slabs:
            scores = torch.ops.onednn.qlinear_pointwise(rounded.values, step, top + 1, *weights, *AS_FLOAT32)
            tile = DenseTile(scores, job.k or 1)
            if job.k and self._cap_loose_radii(shortlist, tile.open_groups(limits), moved, start, tile):
                limits = shortlist.limits(coarse)
            found = tile.below(limits, min(budget, tile.width // 4))
            del scores, tile  # so that the next ones can have their memory, which is in the cache
            waiting.append(found._replace(rows=found.rows + start))
            if sum(len(each.rows) for each in waiting) > self.PAIRS or start == self._slabs[-1].start:
                found = Candidates.join(waiting)
                followed += found.queries.bincount(minlength=len(followed))
                shortlist.crowded |= found.crowded | (followed > budget)
                self._refine(shortlist, found, moved)
                limits, waiting = shortlist.limits(coarse), []
        return shortlist

    def _refine(self, shortlist: Shortlist, found: Candidates, moved: Tensor) -> None:
        found = found._replace(scores=self.fine.pair_scores(moved, found.queries, found.rows))
        found = found.within(shortlist.limits(shortlist.margin))
        if shortlist.k and len(found.queries):
            present, (scores,) = by_query(found.queries, (found.scores, torch.inf))
            shortlist.tighten(scores, present)
        shortlist.add(found)

    def _cap_loose_radii(
        self, shortlist: Shortlist, counts: Tensor, moved: Tensor, start: int, tile: DenseTile
    ) -> bool:
        """Where a radius would let many rows through, a few promising ones give a better one first."""
        tried = shortlist.k + (1 + shortlist.k // 8 if self.axes is None else 4 + shortlist.k // 2)
        loose = (counts >= min(16 * tried, 0.7 * tile.groups)).nonzero()[:, 0]
        if len(loose):
            rows = tile.best_rows(loose, tried).flatten() + start
            scores = self.fine.pair_scores(moved, loose.repeat_interleave(tried), rows).view(-1, tried)
            kth = scores.topk(shortlist.k, largest=False, sorted=False).values.amax(1)
            shortlist.cap(kth.new_full(counts.shape, torch.inf).index_put_((loose,), kth))
        return len(loose) > 0


def _round(points: Tensor, errors: Tensor, step: Tensor | float, zero_point: int, dtype: torch.dtype) -> Rounded:
    levels = (points / step).round_()
    values = (levels + zero_point if zero_point else levels).to(dtype)
    restored = levels.mul_(step)
    norms = vector_norm(restored, dim=1)
    return Rounded(values, norms, errors + vector_norm(restored.sub_(points), dim=1))
