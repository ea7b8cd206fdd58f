"""The scores that real images get against the training set, which say what chance looks like."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpucopy.copies.gallery import Matches
from gpucopy.copies.pairs import Grade, highest_of_each
from gpucopy.copies.scores import DUPLICATE
from gpucopy.stats.calibration import FALSE_ALARMS
from gpucopy.stats.ranks import rank_test, two_sided_pvalue

SMALL_EFFECT = 0.06  # Vargha and Delaney's (2000) "small": one set is larger with probability 0.56
ENOUGH_TO_COMPARE = 100  # training images; fewer could not show that the held-out images are like them


class RealScores(NamedTuple):
    """Of real images in one view, against the nearest training image that is not a duplicate."""

    rows: Tensor
    scores: Tensor
    distances: Tensor
    sources: Tensor


def past_duplicates(matches: Matches, usable: Tensor) -> dict[str, RealScores]:
    """By view, for the queries that are `usable`.

    Real sets hold one photograph twice because it was collected twice. A generator has no such excuse, so a
    duplicate among the controls must not make a copy look like chance.
    """
    copies = matches.pairs[matches.pairs.grades >= Grade.LIKELY]
    stride = 2**32
    copy_keys = copies.queries * stride + copies.sources
    queries = torch.arange(len(usable), device=usable.device)[:, None]

    by_view = {}
    for view, ranking in matches.rankings.items():
        is_duplicate = torch.isin(queries * stride + ranking.sources, copy_keys)
        if "pixels" in matches.rankings:  # only the nearest images were verified
            is_duplicate |= ranking.all_scores <= DUPLICATE
        distances, ranks = ranking.distances.masked_fill(is_duplicate, torch.inf).min(1)
        sources = ranking.sources.gather(1, ranks[:, None])[:, 0]
        kept = usable & distances.isfinite()
        by_view[view] = RealScores(
            queries[kept, 0], (distances / ranking.local_scales)[kept], distances[kept], sources[kept]
        )
    return by_view


def differ(first: Tensor, second: Tensor) -> bool:
    """Whether two sets of measurements differ significantly and by a real amount, by Mann and Whitney's test."""
    if not len(first) or not len(second):
        return False
    test = rank_test(first, second)
    return two_sided_pvalue(test.z) < FALSE_ALARMS and abs(test.probability - 0.5) > SMALL_EFFECT


class Controls:
    """Training images, each against the others, always serve. Held-out images join them if they score alike."""

    def __init__(self, train: dict[str, RealScores], heldout: dict[str, RealScores] | None) -> None:
        self.heldout_is_shifted = heldout is not None and any(
            differ(ours.scores, heldout[view].scores) or differ(ours.distances, heldout[view].distances)
            for view, ours in train.items()
        )
        self.scores: dict[str, Tensor] = {}  # by view, sorted
        for view, ours in train.items():
            joins = heldout is not None and not self.heldout_is_shifted and len(ours.scores) >= ENOUGH_TO_COMPARE
            scores = torch.cat([ours.scores, heldout[view].scores]) if heldout and joins else ours.scores
            self.scores[view] = scores.sort().values

        # For the report, which sets the samples beside the training images.
        self.sources = next(iter(train.values())).sources
        self.lowest_scores = _lowest_of_each(train)


def _lowest_of_each(by_view: dict[str, RealScores]) -> Tensor:
    """Each image's lowest score in any view, as a sample's is."""
    rows, scores = (torch.cat([getattr(each, name) for each in by_view.values()]) for name in ("rows", "scores"))
    return scores[highest_of_each(rows, -scores, 1)]
