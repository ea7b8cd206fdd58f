"""Which samples score lower than chance allows? Low scores are close matches, and the controls are real images.

First a precedence test (Nelson 1963) asks whether the set holds too many low scores at all. Only then are single
samples flagged, by Benjamini and Hochberg's (1995) procedure on conformal p-values (Bates et al. 2023).
"""

import functools
import math

import numpy as np
import torch
from scipy import stats
from torch import Tensor

FALSE_ALARMS = 1e-3  # the chance that anything is flagged when the samples and the controls are exchangeable
FALSE_DISCOVERIES = 0.05  # the expected share of wrong flags when something is


def flag(scores: Tensor, sources: Tensor, controls: Tensor, level: float) -> Tensor:
    """bool (m,). `sources` are the samples' nearest training images, `controls` is sorted, and `level` is this test's
    part of FALSE_ALARMS."""
    if not len(scores) or precedence_pvalue(scores, sources, controls) > level:
        return torch.zeros_like(scores, dtype=torch.bool)
    controls_as_low = torch.searchsorted(controls, scores.contiguous(), right=True)
    pvalues = (1 + controls_as_low.cpu().numpy()) / (1 + len(controls))
    return torch.from_numpy(stats.false_discovery_control(pvalues) <= FALSE_DISCOVERIES).to(scores.device)


def precedence_pvalue(scores: Tensor, sources: Tensor, controls: Tensor) -> float:
    """Counts the samples below the 1st, 2nd, 4th, … lowest control, with Bonferroni's correction for those ranks.

    A collapsed generator repeats one lucky match many times, so samples with one source count once.
    """
    ranks = _ranks(len(controls))
    if not ranks:
        return 1.0
    pvalues = []
    for rank in ranks:
        below = scores < controls[rank - 1]
        pvalues.append(_tail(int(below.sum()), len(sources[below].unique()), len(scores), len(controls), rank))
    return min(1.0, len(ranks) * min(pvalues))


def fewest_detectable(samples: int, controls: int, level: float) -> int | None:
    """How many samples of different sources must score below every control to be flagged; None if all would not do."""
    ranks = _ranks(controls)
    if not ranks:
        return None
    for_flags = math.ceil(samples / (FALSE_DISCOVERIES * (controls + 1)) + 1e-9)
    counts = range(for_flags, samples + 1)
    return next((hits for hits in counts if len(ranks) * _tail(hits, hits, samples, controls, 1) <= level), None)


def _ranks(controls: int) -> list[int]:
    """Beyond the last, no p-value is small enough for a flag."""
    last = int(FALSE_DISCOVERIES * (controls + 1))
    return [2**power for power in range(last.bit_length())]


def _tail(hits: int, distinct_hits: int, samples: int, controls: int, rank: int) -> float:
    """The chance of so many samples below the control of this rank. That number is beta-binomial.

    Many samples would exhaust the distinct sources, so the hits are scaled down to as many samples as controls.
    """
    counted = min(samples, controls)
    evidence = min(distinct_hits, hits * counted // samples)
    pmf = stats.betabinom.pmf(np.arange(evidence, counted + 1), counted, rank, controls + 1 - rank)
    return float(pmf.sum())


@functools.lru_cache(maxsize=4096)  # many groups have the same counts
def wilson_interval(hits: int, count: int, doubtful: int = 0) -> tuple[float, float]:
    """Wilson's 95% interval. Its lower end allows for the false discoveries among the `doubtful` hits."""
    surely = hits - round(FALSE_DISCOVERIES * doubtful)
    low = stats.binomtest(surely, count).proportion_ci(method="wilson").low
    high = stats.binomtest(hits, count).proportion_ci(method="wilson").high
    return float(low), float(high)
