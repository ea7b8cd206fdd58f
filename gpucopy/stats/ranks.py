"""The Mann–Whitney test on nearest-neighbour distances."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RankTest:
    z: float  # negative: the first sample tends to be smaller
    probability: float  # U/mn, which estimates Pr[first > second], a tie counting a half
    interval: tuple[float, float]  # holds that probability with 95% confidence, whatever the distributions


def rank_test(first: Tensor, second: Tensor) -> RankTest:
    """Z_U = (U − mn/2) / σ, where U counts the pairs with first > second, and σ is corrected for ties."""
    m, n = len(first), len(second)
    _, value_of, ties = torch.cat([first, second]).unique(return_inverse=True, return_counts=True)
    ranks = ties.cumsum(0) - (ties.double() - 1) / 2  # equal values share the mean of their ranks
    u = float(ranks[value_of[:m]].sum()) - m * (m + 1) / 2

    tie_correction = float((ties.double() ** 3 - ties).sum()) / ((m + n) * (m + n - 1))
    variance = m * n / 12 * (m + n + 1 - tie_correction)
    z = (u - m * n / 2) / math.sqrt(variance) if len(ties) > 1 else 0.0

    # U/mn errs by more than t in one direction with probability at most exp(−2t²mn/(m + n)) (Meehan et al. 2020).
    probability = u / (m * n)
    margin = math.sqrt(math.log(2 / 0.05) * (m + n) / (2 * m * n))
    return RankTest(z, probability, (max(0.0, probability - margin), min(1.0, probability + margin)))


def two_sided_pvalue(z: float) -> float:
    """Of a standard normal z."""
    return math.erfc(abs(z) / math.sqrt(2))
