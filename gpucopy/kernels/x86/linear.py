"""A linear layer with an int16 product. For a token x and a row w of the weights, quantised as in `int16`:

    output = scale(x) · scale(w) · (quantised x · quantised w) + bias

Reference implementation: `torch.nn.functional.linear`.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np
from torch import Tensor

from gpucopy.kernels.x86 import threads
from gpucopy.kernels.x86.compiling import kernel
from gpucopy.kernels.x86.int16 import Columns, Rows, quantise_column, quantise_row
from gpucopy.kernels.x86.product import BLOCK_ROWS, COLUMNS, ROWS, multiply_int16
from gpucopy.kernels.x86.vectors import WIDTH, fma, load, store


class QuantisedLinear:
    """float32 (..., inputs) to float32 (..., outputs). Inputs come in multiples of 16, and outputs of 64."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        outputs, inputs = weight.shape
        self._weight = weight.contiguous()
        self._bias = bias.contiguous()
        self._columns = Columns.empty(outputs, inputs)
        _quantise_weights(self._weight.numpy(), self._columns, Rows.empty(1, inputs))

    def __reduce__(self) -> tuple:
        return QuantisedLinear, (self._weight, self._bias)  # the panels' width depends on the CPU

    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self._weight.shape
        result = x.new_empty((*x.shape[:-1], outputs))
        tokens = x.contiguous().numpy().reshape(-1, inputs)
        out = result.numpy().reshape(-1, outputs)

        def work(part: slice) -> None:
            rows = Rows.empty(BLOCK_ROWS, inputs)
            products = np.empty((ROWS, COLUMNS), np.int32)
            _linear(tokens[part], self._columns, self._bias.numpy(), out[part], rows, products)

        threads.parallel_for(work, len(tokens))
        return result


@kernel
def _quantise_weights(weight, columns, scratch):
    for column in range(len(weight)):
        quantise_column(weight[column], columns, column, scratch)


@kernel
def _linear(tokens, columns, bias, out, rows, products):
    """`tokens` (n, inputs) to `out` (n, outputs). `rows` and `products` are scratch space."""
    for start in range(0, len(tokens), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(tokens) - start)
        for row in range(count):
            quantise_row(tokens[start + row], rows, row)
        for panel in range(len(columns.panels)):
            for first in range(0, count, ROWS):
                multiply_int16(columns.panels[panel], rows.words[first], products)
                for row in range(first, min(first + ROWS, count)):
                    for lane in range(0, COLUMNS, WIDTH):
                        column = panel * COLUMNS + lane
                        scaled = load(products, (row - first) * COLUMNS + lane) * load(columns.scales, column)
                        store(out[start + row], column, fma(scaled, rows.scales[row], load(bias, column)))
