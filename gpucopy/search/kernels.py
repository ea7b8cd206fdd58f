"""Triton kernels for the search on CUDA. The float32 screen and `measure.pair_distances` are their plain twins."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

DEPTH = 64  # float16 rows are padded to a multiple of this
QUERIES, WARPS, STAGES = 128, 4, 3


@triton.jit
def _round_to_half(points, values, norms, errors, scale, dimensions, padded, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    squares, square_errors = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, padded, BLOCK):
        at = start + tl.arange(0, BLOCK)
        exact = tl.load(points + row * dimensions + at, mask=at < dimensions, other=0.0)
        half = tl.clamp(exact * scale, -65504.0, 65504.0).to(tl.float16)
        tl.store(values + row * padded + at, half, mask=at < padded)
        restored = half.to(tl.float32) / scale
        squares += restored * restored
        square_errors += (restored - exact) * (restored - exact)
    tl.store(norms + row, tl.sqrt_rn(tl.sum(squares)))
    tl.store(errors + row, tl.sqrt_rn(tl.sum(square_errors)))


def round_to_half(points: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """`points × scale` in float16, with each rounded row's norm and rounding error in the original units."""
    count, dimensions = points.shape
    padded = triton.cdiv(dimensions, DEPTH) * DEPTH
    values = points.new_empty((count, padded), dtype=torch.float16)
    norms, errors = points.new_empty(count), points.new_empty(count)
    with torch.cuda.device(points.device):
        _round_to_half[(count,)](points, values, norms, errors, scale, dimensions, padded, BLOCK=512)
    return values, norms, errors


@triton.jit(do_not_specialize=["count", "width", "groups"])
def _group_minima(
    queries, rows, squares, lowest, second, factor, count, width, groups, dimensions,
    QUERIES: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share a band of 16 query blocks, so both operands stay in the L2 cache.
    band, within = tl.program_id(0) // (16 * groups), tl.program_id(0) % (16 * groups)
    height = tl.minimum(tl.cdiv(count, QUERIES) - band * 16, 16)
    group = within // height
    query = (band * 16 + within % height) * QUERIES + tl.arange(0, QUERIES)
    member = tl.arange(0, GROUP)
    column = member * groups + group

    depth = tl.arange(0, DEPTH)
    left = queries + tl.minimum(query, count - 1).to(tl.int64)[:, None] * dimensions + depth[None, :]
    right = rows + tl.minimum(column, width - 1).to(tl.int64)[None, :] * dimensions + depth[:, None]
    products = tl.zeros([QUERIES, GROUP], tl.float32)
    for _ in range(0, dimensions, DEPTH):
        products = tl.dot(tl.load(left), tl.load(right), products)
        left += DEPTH
        right += DEPTH

    scores = products * factor + tl.load(squares + column, mask=column < width, other=1e38)[None, :]
    tagged = ((scores.to(tl.int32, bitcast=True) & -GROUP) | member[None, :]).to(tl.float32, bitcast=True)
    best = tl.min(tagged, 1)
    runner_up = tl.min(tl.where(tagged == best[:, None], 1e38, tagged), 1)
    at = query.to(tl.int64) * groups + group
    tl.store(lowest + at, best, mask=query < count)
    tl.store(second + at, runner_up, mask=query < count)


def group_minima(queries: Tensor, rows: Tensor, squares: Tensor, factor: float, size: int) -> tuple[Tensor, Tensor]:
    """The two lowest of `squares + factor × queries @ rows.T` in each group of `size` columns, for `GroupTile`."""
    count, groups = len(queries), triton.cdiv(len(rows), size)
    lowest, second = squares.new_empty((2, count, groups)).unbind()
    with torch.cuda.device(queries.device):
        _group_minima[(triton.cdiv(count, QUERIES) * groups,)](
            queries, rows, squares, lowest, second, factor, count, len(rows), groups, rows.shape[1],
            QUERIES=QUERIES, GROUP=size, DEPTH=DEPTH, num_warps=WARPS, num_stages=STAGES,
        )  # fmt: skip
    return lowest, second


@triton.jit(do_not_specialize_on_alignment=["queries", "database", "rows", "columns"])
def _pair_distances(queries, database, rows, columns, distances, dimensions, BLOCK: tl.constexpr):
    pair = tl.program_id(0)
    query, row = queries + tl.load(rows + pair) * dimensions, database + tl.load(columns + pair) * dimensions
    total = tl.zeros([BLOCK], tl.float64)
    for start in range(0, dimensions, BLOCK):
        at = start + tl.arange(0, BLOCK)
        difference = tl.load(query + at, mask=at < dimensions, other=0.0).to(tl.float64)
        difference -= tl.load(row + at, mask=at < dimensions, other=0.0).to(tl.float64)
        total += difference * difference
    tl.store(distances + pair, tl.sqrt(tl.sum(total)))


def pair_distances(queries: Tensor, database: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Every pair is summed in the same order, so equal rows tie exactly."""
    distances = queries.new_empty(len(rows), dtype=torch.float64)
    operands = [tensor.contiguous() for tensor in (queries, database, rows, columns)]
    if len(rows):
        with torch.cuda.device(queries.device):
            _pair_distances[(len(rows),)](*operands, distances, queries.shape[1], BLOCK=256, num_warps=1)
    return distances
