"""Finds the score below which samples are copies, from the scores that chance gives. docs/methods.md explains it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpucopy.randomness import seeded_sample
from gpucopy.stats.matching import Matches

EXCESS = 10  # how many times chance the matches must be, to show copying
SURPRISE = -math.log(1e-4)  # and how unlikely
LENIENT = 3, -math.log(0.01)  # the same two, for what a second view adds once copying is shown
PURITY = 5  # the threshold never widens until more than a fifth of the matches are chance
WIDENING = 20  # the cost, in matches, of a unit of threshold: a few lucky ones do not carry it across a gap
FARTHEST = 0.85  # above this score, the nearest training image hardly stands out from the next
NEAR_DUPLICATE = 0.45  # at or below this score, two images look like one photograph
PLAIN = 0.15  # at or below this score, repeats of one match count separately


class Decision(NamedTuple):
    threshold: float  # −inf if no copying was shown
    by_chance: float  # how many of the newly flagged samples are expected to be chance matches


def _count(scores: Tensor, thresholds: Tensor) -> Tensor:
    return torch.searchsorted(scores.sort().values, thresholds, right=True).double()


def _count_distinct(scores: Tensor, targets: Tensor, thresholds: Tensor) -> Tensor:
    """A collapsed generator repeats one lucky match many times; that is one piece of evidence."""
    kinds, groups = targets.unique(return_inverse=True)
    return _count(scores.new_full(kinds.shape, torch.inf).scatter_reduce_(0, groups, scores, "amin"), thresholds)


def _beats_chance(
    hits: Tensor, controls: Tensor, odds: float, excess: float = EXCESS, surprise: float = SURPRISE
) -> Tensor:
    """By chance there are `odds` hits for each control. The second test is Chernoff's bound on the binomial."""
    total, share = hits + controls, odds / (1 + odds)
    found = torch.xlogy(hits, hits / (total * share)) + torch.xlogy(controls, controls / (total * (1 - share)))
    return (hits >= excess * odds * (1 + controls)) & (found >= surprise)


def fewest_detectable(samples: int, controls: int, train_per_decoy: float | None) -> int:
    """The fewest copies that could beat chance, were they closer than every control."""
    odds = min(samples / controls, train_per_decoy or math.inf)
    return math.ceil(max(EXCESS * odds, SURPRISE / math.log1p(1 / odds)))


def count_heldout_copies(samples: Matches) -> int:
    if samples.decoy_scores is None:
        return 0
    return int(((samples.decoy_scores <= PLAIN / 3) & (samples.scores > NEAR_DUPLICATE)).sum())


def decide(samples: Matches, real: Matches, train_per_decoy: float | None, flagged: Tensor) -> Decision:
    """`real` holds the scores of unseen real images. Samples in `flagged` are known copies already."""
    thresholds, odds = samples.scores.sort().values, len(samples.scores) / len(real.scores)
    hits, controls = _count(samples.scores, thresholds), _count(real.scores, thresholds)
    new_hits = _count(samples.scores[~flagged], thresholds)

    # First control: real images as queries.
    shown = _beats_chance(_count_distinct(samples.scores, samples.sources, thresholds), controls, odds)
    shown |= _beats_chance(hits, controls, odds) & (thresholds <= PLAIN)
    if odds > 1:  # many samples exhaust the distinct sources, which must not weaken the evidence
        some = seeded_sample(len(samples.scores), len(real.scores), 0).to(thresholds.device)
        shown |= _beats_chance(_count_distinct(samples.scores[some], samples.sources[some], thresholds), controls, 1)
    adds = _beats_chance(new_hits, controls, odds, *LENIENT)
    chance = odds * controls
    cost = 1.5 * chance

    # Second control: real images as decoys, which the generator can only have matched by chance.
    if train_per_decoy and samples.decoy_scores is not None and samples.decoys is not None:
        decoyed = samples.decoy_scores < samples.scores * 0.999 - 1e-3  # an image in both sets counts as training
        on_train = _count_distinct(samples.scores[~decoyed], samples.sources[~decoyed], thresholds)
        on_decoys = _count_distinct(samples.decoy_scores[decoyed], samples.decoys[decoyed], thresholds)
        shown |= _beats_chance(on_train, on_decoys, train_per_decoy)
        new_decoys = _count(samples.decoy_scores[decoyed & ~flagged], thresholds)
        adds |= _beats_chance(new_hits, new_decoys, train_per_decoy, *LENIENT)
        # Where one decoy stands for many chance matches, seeing none says little about where to stop.
        if train_per_decoy <= EXCESS * max(1, odds):
            by_decoys = train_per_decoy * new_decoys
            chance, cost = torch.minimum(chance, by_decoys), chance / 2 + 2 * by_decoys

    # A model can lean toward its training set without copying it: a copy must also be closer than real images get.
    close = (thresholds <= NEAR_DUPLICATE) | ((controls <= len(real.scores) / EXCESS) & (thresholds <= FARTHEST))
    shown &= close
    # Known copies pass any test again, so a second view must also bring evidence of its own.
    if not shown.any() or (flagged.any() and not (adds & close).any()):
        return Decision(-math.inf, 0.0)
    # Copying is shown. Widen the threshold for as long as that takes in more copies than chance matches.
    allowed = shown | (close & (hits >= hits[shown][0] / 3) & (hits >= PURITY * chance))
    cost += WIDENING * max(1, min(odds, train_per_decoy or odds)) * thresholds
    best = (new_hits - cost).masked_fill(~allowed, -torch.inf).argmax()
    return Decision(float(thresholds[best]), float(torch.minimum(chance, new_hits)[best]))
