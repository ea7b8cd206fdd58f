"""The kernels of the search on CUDA. docs/search.md shows why float16 misses no neighbour."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

DIMENSIONS_PER_STEP = 64  # of the product; float16 rows are padded to a multiple of it
QUERIES_PER_PROGRAM = 128
FLOAT16_MAX = tl.constexpr(65504.0)
NO_SCORE = tl.constexpr(1e38)  # above every score; finite, as infinity would become NaN once its last bits are set
BAND = tl.constexpr(16)  # blocks of queries that neighbouring programs share


def round_to_half(points: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Round float32 points x (n, d) to x̂ = float16(scale · x) / scale, and measure what that does to them.

    Returns scale · x̂ in float16 (n, d padded with zeros), ‖x̂‖ (n,) and ‖x − x̂‖ (n,).
    Reference implementation: none is needed, as `search.filters.Float32Filter` does not round.
    """
    count, dimensions = points.shape
    padded = triton.cdiv(dimensions, DIMENSIONS_PER_STEP) * DIMENSIONS_PER_STEP
    values = points.new_empty((count, padded), dtype=torch.float16)
    norms = points.new_empty(count)
    errors = points.new_empty(count)
    with torch.cuda.device_of(points):
        _round_to_half[(count,)](points.contiguous(), values, norms, errors, scale, dimensions, padded, BLOCK=512)
    return values, norms, errors


@triton.jit
def _round_to_half(points, values, norms, errors, scale, dimensions, padded, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros([BLOCK], tl.float32)
    squared_errors = tl.zeros([BLOCK], tl.float32)
    for start in range(0, padded, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        exact = tl.load(points + row * dimensions + columns, mask=columns < dimensions, other=0.0)
        half = tl.clamp(exact * scale, -FLOAT16_MAX, FLOAT16_MAX).to(tl.float16)
        tl.store(values + row * padded + columns, half, mask=columns < padded)
        rounded = half.to(tl.float32) / scale
        squares += rounded * rounded
        squared_errors += (rounded - exact) * (rounded - exact)
    tl.store(norms + row, tl.sqrt_rn(tl.sum(squares)))
    tl.store(errors + row, tl.sqrt_rn(tl.sum(squared_errors)))


def group_minima(queries: Tensor, rows: Tensor, squares: Tensor, factor: float, size: int) -> tuple[Tensor, Tensor]:
    """The two lowest of score[i, j] = squares[j] + factor · queries[i]·rows[j] in each group of `size` rows.

    `queries` (m, d) and `rows` (n, d) come from `round_to_half`, and `size` is a power of two. Row j is member
    j // groups of group j % groups. Both results are float32 (m, groups), with the member's number in the last
    log₂(size) bits of each score. The product is fused with the selection, so that the (m, n) scores never reach
    memory; compare Johnson, Douze and Jégou 2017, "Billion-scale similarity search with GPUs".
    Reference implementation: `search.filters.Float32Filter` with its `DenseTile`.
    """
    query_count, dimensions = queries.shape
    groups = triton.cdiv(len(rows), size)
    lowest, second = squares.new_empty((2, query_count, groups)).unbind()
    grid = (triton.cdiv(query_count, QUERIES_PER_PROGRAM) * groups,)
    with torch.cuda.device_of(queries):
        _group_minima[grid](
            queries, rows, squares, lowest, second, factor, query_count, len(rows), groups, dimensions,
            QUERIES=QUERIES_PER_PROGRAM, GROUP=size, STEP=DIMENSIONS_PER_STEP, num_warps=4, num_stages=3,
        )  # fmt: skip
    return lowest, second


@triton.jit(do_not_specialize=["query_count", "row_count", "groups"])
def _group_minima(
    queries, rows, squares, lowest, second, factor, query_count, row_count, groups, dimensions,
    QUERIES: tl.constexpr, GROUP: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    # A program takes one block of queries and one group. As in the "grouped ordering" of Triton's matrix product
    # tutorial, neighbouring programs share a band of blocks, so that both operands stay in the L2 cache.
    band = tl.program_id(0) // (BAND * groups)
    within_band = tl.program_id(0) % (BAND * groups)
    blocks_in_band = tl.minimum(tl.cdiv(query_count, QUERIES) - band * BAND, BAND)
    block = band * BAND + within_band % blocks_in_band
    group = within_band // blocks_in_band
    query = block * QUERIES + tl.arange(0, QUERIES)
    member = tl.arange(0, GROUP)
    row = member * groups + group

    # Beyond the end, the last query or row is read again, which spares the loop its masks.
    step = tl.arange(0, STEP)
    left = queries + tl.minimum(query, query_count - 1).to(tl.int64)[:, None] * dimensions + step[None, :]
    right = rows + tl.minimum(row, row_count - 1).to(tl.int64)[None, :] * dimensions + step[:, None]
    products = tl.zeros([QUERIES, GROUP], tl.float32)
    for _ in range(0, dimensions, STEP):
        products = tl.dot(tl.load(left), tl.load(right), products)
        left += STEP
        right += STEP
    scores = products * factor + tl.load(squares + row, mask=row < row_count, other=NO_SCORE)[None, :]

    # With the member's number in a score's last bits, one minimum finds both, and no two scores are equal.
    leading_bits = scores.to(tl.int32, bitcast=True) & -GROUP
    tagged = (leading_bits | member[None, :]).to(tl.float32, bitcast=True)
    best = tl.min(tagged, 1)
    runner_up = tl.min(tl.where(tagged == best[:, None], NO_SCORE, tagged), 1)
    offsets = query.to(tl.int64) * groups + group
    tl.store(lowest + offsets, best, mask=query < query_count)
    tl.store(second + offsets, runner_up, mask=query < query_count)


def pair_distances(queries: Tensor, database: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """distance[p] = ‖queries[rows[p]] − database[columns[p]]‖, by subtraction in float64.

    Every pair is summed in the same order, so equal rows tie exactly.
    Reference implementation: `search.distances.plain_pair_distances`.
    """
    distances = queries.new_empty(len(rows), dtype=torch.float64)
    operands = [tensor.contiguous() for tensor in (queries, database, rows, columns)]
    if len(rows):
        with torch.cuda.device_of(queries):
            _pair_distances[(len(rows),)](*operands, distances, queries.shape[1], BLOCK=256, num_warps=1)
    return distances


@triton.jit(do_not_specialize_on_alignment=["queries", "database", "rows", "columns"])
def _pair_distances(queries, database, rows, columns, distances, dimensions, BLOCK: tl.constexpr):
    pair = tl.program_id(0)
    query = queries + tl.load(rows + pair) * dimensions
    row = database + tl.load(columns + pair) * dimensions
    squares = tl.zeros([BLOCK], tl.float64)
    for start in range(0, dimensions, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        inside = offsets < dimensions
        difference = tl.load(query + offsets, mask=inside, other=0.0).to(tl.float64)
        difference -= tl.load(row + offsets, mask=inside, other=0.0).to(tl.float64)
        squares += difference * difference
    tl.store(distances + pair, tl.sqrt(tl.sum(squares)))
