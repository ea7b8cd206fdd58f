"""A Triton kernel for the backbone on CUDA. `dinov2.add_and_norm` holds its plain twin."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 4


@triton.jit(do_not_specialize=["count"])
def _add_and_norm(stream, update, normed, count, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    total = tl.load(stream + at, mask=inside, other=0.0) + tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(stream + at, total, mask=inside)
    centred = tl.where(inside, total - tl.sum(total, 1)[:, None] / WIDTH, 0.0)
    tl.store(normed + at, centred * tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + epsilon)[:, None], mask=inside)


def add_and_norm(stream: Tensor, update: Tensor, epsilon: float) -> Tensor:
    width = stream.shape[-1]
    normed, count = torch.empty_like(update), stream.numel() // width
    with torch.cuda.device(stream.device):
        _add_and_norm[(triton.cdiv(count, ROWS),)](
            stream, update, normed, count, epsilon, WIDTH=width, BLOCK=triton.next_power_of_2(width), ROWS=ROWS
        )
    return normed
