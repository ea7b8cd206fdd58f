"""A residual addition fused with layer normalisation (Ba, Kiros and Hinton 2016), without gain or shift.

    stream ← stream + update
    result = (stream − mean) / √(variance + ε), with the mean and variance of each token

Reference implementation: the last lines of `backbones.dinov2.add_and_norm`.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS_PER_PROGRAM = 4


def add_and_norm(stream: Tensor, update: Tensor, epsilon: float) -> Tensor:
    """Both are contiguous (..., width). The float32 stream changes in place, and the result has the update's type."""
    width = stream.shape[-1]
    count = stream.numel() // width
    normed = torch.empty_like(update)
    grid = (triton.cdiv(count, TOKENS_PER_PROGRAM),)
    with torch.cuda.device_of(stream):
        _add_and_norm[grid](
            stream, update, normed, count, epsilon,
            WIDTH=width, BLOCK=triton.next_power_of_2(width), TOKENS=TOKENS_PER_PROGRAM,
        )  # fmt: skip
    return normed


@triton.jit(do_not_specialize=["count"])
def _add_and_norm(
    stream, update, normed, count, epsilon,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = tokens * WIDTH + columns  # (TOKENS, BLOCK)
    inside = (tokens < count) & (columns < WIDTH)

    total = tl.load(stream + offsets, mask=inside, other=0.0)
    total += tl.load(update + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(stream + offsets, total, mask=inside)

    mean = tl.sum(total, 1)[:, None] / WIDTH
    centred = tl.where(inside, total - mean, 0.0)
    variance = tl.sum(centred * centred, 1) / WIDTH
    tl.store(normed + offsets, centred * tl.rsqrt(variance + epsilon)[:, None], mask=inside)
