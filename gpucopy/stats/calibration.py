"""Which samples score lower than chance allows? Low scores are close matches, and the controls are real images.

First a precedence test (Nelson 1963) asks whether the set holds far too many low scores. Only then are single samples
flagged, by the local false discovery rate of their conformal p-values (Bates et al. 2023; Soloff, Xiang and Fithian
2024). Unlike Benjamini and Hochberg's procedure, that does not pad a clear set of copies with chance matches.
"""

import functools
import math

import numpy as np
import torch
from scipy import stats
from torch import Tensor

FALSE_ALARMS = 1e-3  # the chance that anything is flagged when the samples and the controls are exchangeable
EXCESS = 20  # times the controls' share of low scores; a generator of one class in ten could reach 10 honestly
FALSE_DISCOVERIES = 0.2  # the chance that the weakest flag is wrong, which bounds the share of all; Efron's (2007) cut


def flag(scores: Tensor, sources: Tensor, controls: Tensor, level: float, farthest: float) -> Tensor:
    """bool (m,): which scores are too low for chance. A sample that is known to be a copy has a score of −∞.

    `sources` are the samples' nearest training images, and `controls` is sorted. `level` is this test's part of
    FALSE_ALARMS. A score above `farthest` is no match, however rare it is among the controls.
    """
    matches = scores.masked_fill(scores > farthest, torch.inf)
    is_open = scores > -torch.inf
    flags = torch.zeros_like(is_open)
    if not is_open.any() or precedence_pvalue(matches, sources, controls, EXCESS) > level:
        return flags
    # The set copies. Yet its other samples may all be honest, so they must also stand out by themselves.
    if precedence_pvalue(matches[is_open], sources[is_open], controls, 1 / FALSE_DISCOVERIES) > level:
        return flags
    pvalues = conformal_pvalues(scores[is_open], controls)
    flags[is_open] = pvalues <= support_line_threshold(pvalues)
    return flags & (scores <= farthest)


def conformal_pvalues(scores: Tensor, controls: Tensor) -> Tensor:
    """p = (1 + the controls that score as low) / (1 + all controls). `controls` is sorted."""
    return (1 + torch.searchsorted(controls, scores.contiguous(), right=True)).double() / (1 + len(controls))


def support_line_threshold(pvalues: Tensor) -> float:
    """The k-th lowest p-value, for the k that maximises q k − m₀ p₍ₖ₎; 0 if that is nowhere positive.

    q is FALSE_DISCOVERIES, and m₀ the number of honest samples, which is Storey's (2002) estimate from p > 1/2.
    """
    honest = min(len(pvalues), 2 * (1 + int((pvalues > 0.5).sum())))
    ordered = pvalues.sort().values
    ranks = torch.arange(1, len(ordered) + 1, dtype=torch.float64, device=ordered.device)
    gain, best = (FALSE_DISCOVERIES * ranks - honest * ordered).masked_fill(ordered > 0.5, -1).max(0)
    return float(ordered[best]) if gain > 0 else 0.0


def precedence_pvalue(scores: Tensor, sources: Tensor, controls: Tensor, excess: float) -> float:
    """Counts the samples below the 1st, 2nd, 4th, … lowest control, with Bonferroni's correction for those ranks.

    Only a count of `excess` times chance is tested. A collapsed generator repeats one lucky match many times, so
    samples with one source count once.
    """
    ranks = _ranks(len(controls))
    pvalues = [1.0]
    for rank in ranks:
        below = scores < controls[rank - 1]
        hits, distinct_hits = int(below.sum()), len(sources[below].unique())
        if hits >= _fewest_in_excess(len(scores), len(controls), rank, excess):
            pvalues.append(len(ranks) * _tail(hits, distinct_hits, len(scores), len(controls), rank))
    return min(pvalues)


def fewest_detectable(samples: int, controls: int, level: float) -> int | None:
    """How many samples of different sources must score below every control to be flagged; None if all would not do."""
    tests = len(_ranks(controls))
    counts = range(_fewest_in_excess(samples, controls, rank=1, excess=EXCESS), samples + 1)
    return next((hits for hits in counts if tests * _tail(hits, hits, samples, controls, rank=1) <= level), None)


def _fewest_in_excess(samples: int, controls: int, rank: int, excess: float) -> int:
    return math.ceil(excess * samples * rank / (controls + 1))


def _ranks(controls: int) -> list[int]:
    """Beyond the last, not even all samples would be in excess."""
    last = (controls + 1) // EXCESS
    return [2**power for power in range(last.bit_length())]


def _tail(hits: int, distinct_hits: int, samples: int, controls: int, rank: int) -> float:
    """The chance of so many samples below the control of this rank. That number is beta-binomial.

    Many samples would exhaust the distinct sources, so the hits are scaled down to as many samples as controls.
    Two training images that are each other's nearest give two controls from one match, so controls count in pairs.
    """
    counted = min(samples, controls)
    evidence = min(distinct_hits, hits * counted // samples)
    pairs, pair_rank = controls // 2, math.ceil(rank / 2)
    pmf = stats.betabinom.pmf(np.arange(evidence, counted + 1), counted, pair_rank, pairs + 1 - pair_rank)
    return float(pmf.sum())


@functools.lru_cache(maxsize=4096)  # many groups have the same counts
def wilson_interval(hits: int, count: int, doubtful: int = 0) -> tuple[float, float]:
    """Wilson's 95% interval. Its lower end allows for the false discoveries among the `doubtful` hits."""
    surely = hits - round(FALSE_DISCOVERIES * doubtful)
    low = stats.binomtest(surely, count).proportion_ci(method="wilson").low
    high = stats.binomtest(hits, count).proportion_ci(method="wilson").high
    return float(low), float(high)
