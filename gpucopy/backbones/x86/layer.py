"""A linear layer."""

# mypy: disable-error-code="no-untyped-def"

import numpy as np
from torch import Tensor

from gpucopy.backbones.x86.rounding import Columns, Rows, round_column, round_row
from gpucopy.x86 import threads
from gpucopy.x86.compiling import entry
from gpucopy.x86.product import COLUMNS, ROWS, RUN, multiply_shorts
from gpucopy.x86.vectors import WIDTH, fma, load, store


class Layer:
    """Its inputs come in multiples of 16, and its outputs of 64."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._weight, self._bias = weight.contiguous(), bias.contiguous()
        self._columns = Columns.empty(*weight.shape)
        _round_weights(self._weight.numpy(), self._columns, Rows.empty(1, weight.shape[1]))

    def __reduce__(self) -> tuple:
        return Layer, (self._weight, self._bias)  # the panels' width depends on the CPU

    def __call__(self, x: Tensor) -> Tensor:
        result = x.new_empty((*x.shape[:-1], len(self._bias)))
        tokens, out = (each.contiguous().numpy().reshape(-1, each.shape[-1]) for each in (x, result))

        def work(part: slice) -> None:
            room = Rows.empty(RUN, tokens.shape[1]), np.empty((ROWS, COLUMNS), np.int32)
            _apply(tokens[part], self._columns, self._bias.numpy(), out[part], *room)

        threads.share(work, len(tokens))
        return result


@entry
def _round_weights(weight, columns, spare):
    for column in range(len(weight)):
        round_column(weight[column], columns, column, spare)


@entry
def _apply(tokens, columns, bias, out, rows, products):
    for start in range(0, len(tokens), RUN):
        count = min(RUN, len(tokens) - start)
        for row in range(count):
            round_row(tokens[start + row], rows, row)
        for panel in range(len(columns.panels)):
            for group in range(0, count, ROWS):
                multiply_shorts(columns.panels[panel], rows.words[group], products)
                for row in range(group, min(group + ROWS, count)):
                    for at in range(0, COLUMNS, WIDTH):
                        column = panel * COLUMNS + at
                        scaled = load(products, (row - group) * COLUMNS + at) * load(columns.steps, column)
                        store(out[start + row], column, fma(scaled, rows.steps[row], load(bias, column)))
