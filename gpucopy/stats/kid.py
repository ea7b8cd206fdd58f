"""The Kernel Inception Distance (Bińkowski et al. 2018, arXiv:1801.01401).

It is the unbiased estimate of the squared maximum mean discrepancy under the kernel k(x, y) = (x·y/d + 1)³,

    MMD² = mean_{i≠j} k(x_i, x_j) + mean_{i≠j} k(y_i, y_j) − 2 mean_{i,j} k(x_i, y_j),

averaged over random subsets of the two sets.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpucopy.distributed.sharded import Sharded, Table
from gpucopy.hardware import inner_products
from gpucopy.randomness import seeded_sample

SUBSETS, SUBSET_SIZE = 100, 1000  # torch-fidelity's defaults
BLOCK_ROWS = 1024  # rows of the kernel matrix that are held at once
CPU_BAND_ROWS = 256  # a CPU gains from skipping most of a symmetric matrix's lower half; a GPU from fewer launches


@dataclass(frozen=True)
class KernelDistance:
    mean: float
    std: float  # over the subsets, but at least the standard error of `mean`, since small sets' subsets hardly differ


def estimate(
    generated: Tensor, real: Table, subsets: int, subset_size: int, seed: int, device: torch.device
) -> KernelDistance:
    size = min(subset_size, len(generated), len(real))
    if size == len(generated) == len(real):
        subsets = 1  # every subset would be the same

    def subset(points: Table, number: int, side: int) -> Tensor:
        rows = seeded_sample(len(points), size, (seed, number, side))
        return Sharded.of(points).take(rows).to(device)

    estimates, shared_variances = [], []
    for number in range(subsets):
        x, y = subset(generated, number, 0), subset(real, number, 1)
        x_within, y_within = _means_within(x), _means_within(y)
        x_between, y_between = _means_between(x, y)
        estimates.append(x_within.mean() + y_within.mean() - 2 * x_between.mean())

        # Subsets share their sets' luck, so their spread misses the variance of the whole sets' estimate. That is
        # Var(influence) / n for each set, where a point's influence is Hoeffding's projection of the U-statistic.
        x_influence, y_influence = 2 * (x_within - x_between), 2 * (y_within - y_between)
        shared_variances.append(x_influence.var() / len(generated) + y_influence.var() / len(real))

    between_subsets, mean = torch.var_mean(torch.stack(estimates), correction=0)
    variance_of_mean = torch.stack(shared_variances).mean() + between_subsets / subsets
    return KernelDistance(float(mean), float(torch.maximum(between_subsets, variance_of_mean).sqrt()))


def _kernel(x: Tensor, y: Tensor) -> Tensor:
    return inner_products(x, y.to(x.dtype)).div_(x.shape[1]).add_(1).pow_(3)


def _means_between(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's mean kernel with the other set, in float64: (len(x),) and (len(y),)."""
    x_sums = x.new_zeros(len(x), dtype=torch.float64)
    y_sums = y.new_zeros(len(y), dtype=torch.float64)
    for start in range(0, len(x), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        block = _kernel(x[rows], y)
        x_sums[rows] += block.sum(1)
        y_sums += block.sum(0)
    return x_sums / len(y), y_sums / len(x)


def _means_within(x: Tensor) -> Tensor:
    """Each point's mean kernel with the others of its set, in float64, from the entries above the diagonal."""
    step = BLOCK_ROWS if x.is_cuda else CPU_BAND_ROWS
    sums = x.new_zeros(len(x), dtype=torch.float64)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        band = _kernel(x[rows], x[start:]).triu_(1)
        sums[rows] += band.sum(1)
        sums[start:] += band.sum(0)
    return sums / (len(x) - 1)
