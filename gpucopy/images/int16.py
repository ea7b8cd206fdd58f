"""Linear layers in 16-bit integers, which x86 multiplies about twice as fast as float32.

Each token and each row of weights has a step of its own, so that their product just fits 32 bits. The error is then
about that of float16.
"""

# mypy: disable-error-code="no-untyped-def"

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpucopy.features import slabs
from gpucopy.x86 import threads
from gpucopy.x86.compiling import entry, helper
from gpucopy.x86.product import COLUMNS, ROWS, RUN, empty_panels, multiply_shorts
from gpucopy.x86.vectors import WIDTH, as_vector, fma, largest, load, rint, store, total

PIECE = 1
LEVELS = 32_766
LENGTH = 46_200  # of a vector, in levels: √2³¹, less what rounding adds in up to 2¹⁶ dimensions


class Layer:
    """Its inputs come in multiples of 16, and its outputs of 64."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._weight, self._bias = weight.contiguous(), bias.contiguous()
        levels, self._steps = np.empty(weight.shape, np.int16), np.empty(len(weight), np.float32)
        _round_all(self._weight.numpy(), levels, self._steps)
        self._panels = empty_panels(len(weight) // COLUMNS, weight.shape[1] // 2)
        self._panels[:] = levels.view(np.int32).reshape(len(self._panels), COLUMNS, -1).swapaxes(1, 2)

    def __reduce__(self) -> tuple:
        return Layer, (self._weight, self._bias)  # the panels' width depends on the CPU

    def __call__(self, x: Tensor) -> Tensor:
        result = x.new_empty((*x.shape[:-1], len(self._steps)))
        tokens, out = (each.contiguous().numpy().reshape(-1, each.shape[-1]) for each in (x, result))

        def work(rows: slice) -> None:
            levels = np.empty((RUN, tokens.shape[1]), np.int16)
            room = levels, levels.view(np.int32), np.empty(RUN, np.float32), np.empty((ROWS, COLUMNS), np.int32)
            _apply(tokens[rows], self._panels, self._steps, self._bias.numpy(), out[rows], *room)

        count = threads.available()
        threads.run(work, slabs(len(tokens), -(-len(tokens) // count)), count)
        return result


def image_by_image(network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Each thread takes its own images through the whole network, so that none waits for another after every layer."""
    count = threads.available()
    if len(images) < count or not threads.ARE_TORCHS:
        return network(images)
    pieces = list(images.split(PIECE))

    def work(number: int) -> None:
        pieces[number] = network(pieces[number])

    threads.run(work, range(len(pieces)), count)
    return torch.cat(pieces)


@entry
def _apply(tokens, panels, weight_steps, bias, out, levels, words, steps, products):
    for start in range(0, len(tokens), RUN):
        count = min(RUN, len(tokens) - start)
        for row in range(count):
            steps[row] = _round(tokens[start + row], levels[row])
        for panel in range(len(panels)):
            for group in range(0, count, ROWS):
                multiply_shorts(panels[panel], words[group], products)
                for row in range(group, min(group + ROWS, count)):
                    for at in range(0, COLUMNS, WIDTH):
                        column = panel * COLUMNS + at
                        scaled = load(products, (row - group) * COLUMNS + at) * load(weight_steps, column)
                        store(out[start + row], column, fma(scaled, steps[row], load(bias, column)))


@entry
def _round_all(rows, levels, steps):
    for row in range(len(rows)):
        steps[row] = _round(rows[row], levels[row])


@helper
def _round(values, levels):
    """Returns the step, which a NaN or an infinity carries into the result."""
    zero = squares = peak = as_vector(0, np.float32)
    for at in range(0, len(values), WIDTH):
        part = load(values, at)
        squares, peak = fma(part, part, squares), max(peak, max(part, zero - part))
    length = np.sqrt(total(squares))
    step = np.float32(max(length / LENGTH, largest(peak) / LEVELS, 1e-30) + 0 * length)
    for at in range(0, len(values), WIDTH):
        store(levels, at, rint(load(values, at) * (1 / step)))
    return step
