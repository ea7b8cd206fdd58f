"""The default copy rate: which samples match training points more often, and more closely, than chance allows."""

import functools
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpucopy.features import Features, check_count, check_sets
from gpucopy.hardware import Device, exact_math
from gpucopy.search import Index
from gpucopy.stats import balls
from gpucopy.stats.matching import MIN_TRAIN, Matcher, Matches, Views, closest
from gpucopy.stats.threshold import count_heldout_copies, decide, fewest_detectable

FEW_DIMENSIONS = 4.5  # above this, the paper's power law is too rough to trust


@dataclass(frozen=True)
class Match:
    index: int  # in generated
    source: int  # in train
    score: float  # 0 for an exact copy, near 1 for an unrelated image
    by: str  # "pixels", "features" or "ball"


@dataclass(frozen=True)
class CopyRateResult:
    rate: float
    interval: tuple[float, float]  # 95%
    detection_limit: float  # the smallest rate that these sample sizes could have shown
    distinct_sources: int
    heldout_copies: int  # samples that plainly copy a held-out point instead: many suggest swapped roles
    copies: tuple[Match, ...] = field(repr=False)  # closest first
    scores: Tensor = field(repr=False, compare=False)  # of every sample, flagged or not
    sources: Tensor = field(repr=False, compare=False)


class CopyDetector:
    """The real side of the copy rate, prepared once."""

    def __init__(self, train: Views, heldout: Views | None, seed: int, backend: str, device: torch.device) -> None:
        self.matcher = Matcher(train, heldout, seed, backend, device)
        self._train, self._heldout, self._seed = train, heldout, seed
        self._index = functools.partial(Index, backend=backend, device=device)

    @exact_math()
    def detect(self, samples: Views) -> CopyRateResult:
        by_view = self.matcher.match(samples)
        best = closest(by_view)
        flagged, by_chance = torch.zeros_like(best.scores, dtype=torch.bool), 0.0
        copies: list[Match] = []
        for view, matches in by_view.items():
            decision = decide(matches, self.matcher.chance[view], self.matcher.train_per_decoy, flagged)
            new = (matches.scores <= decision.threshold) & ~flagged
            copies += _records(new, matches, view)
            flagged, by_chance = flagged | new, by_chance + decision.by_chance
        if "pixels" not in by_view and samples.features is not None and self._ball_rule:
            copies += _records(self._ball_rule.copies(self._index(samples.features)) & ~flagged, best, "ball")

        count, controls = len(flagged), len(next(iter(self.matcher.chance.values())).scores)
        limit = min(1.0, fewest_detectable(count, controls, self.matcher.train_per_decoy) / count)
        low, high = _wilson(max(0.0, len(copies) - by_chance), count)[0], _wilson(len(copies), count)[1]
        interval = (low, high) if copies else (0.0, max(limit, high))
        copies.sort(key=lambda copy: (copy.score, copy.index))
        misplaced = max(map(count_heldout_copies, by_view.values()))
        distinct = len({copy.source for copy in copies})
        return CopyRateResult(
            len(copies) / count, interval, limit, distinct, misplaced, tuple(copies), best.scores, best.sources
        )

    @functools.cached_property
    def _ball_rule(self) -> balls.BallRule | None:
        """The paper's per-ball rule, where it can be trusted: in few dimensions, if it clears the held-out data."""
        assert self._train.features is not None
        index = self.matcher.index_of(self._train.features) or self._index(self._train.features)
        dimension = balls.intrinsic_dimension(index, self._seed)
        if dimension > FEW_DIMENSIONS:
            return None
        rule, unseen = (
            balls.BallRule(index, max(1, round(dimension))),
            self._heldout.features if self._heldout else None,
        )
        return None if unseen is not None and rule.copies(self._index(unseen)).any() else rule


def _records(chosen: Tensor, matches: Matches, by: str) -> list[Match]:
    rows = chosen.nonzero()[:, 0]
    columns = rows.tolist(), matches.sources[rows].tolist(), matches.scores[rows].tolist()
    return [Match(index, source, score, by) for index, source, score in zip(*columns, strict=True)]


def _wilson(hits: float, count: int, z: float = 1.96) -> tuple[float, float]:
    centre, spread = hits + z**2 / 2, z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    return max(0.0, (centre - spread) / (count + z**2)), min(1.0, (centre + spread) / (count + z**2))


def copy_rate(
    generated: Features,
    *,
    train: Features,
    heldout: Features | None = None,
    seed: int = 0,
    backend: str = "auto",
    device: Device = None,
) -> CopyRateResult:
    """The share of generated samples that copy a training point, and which they are.

    A sample's score is its distance to the nearest training point over the mean distance to the 4th to 10th.
    Samples are flagged where low scores are ten times commoner than chance, which is measured on `heldout`, or
    without it on the training points themselves. In few dimensions, the balls of `data_copy_detect` count too.

    >>> train, fresh = torch.randn(2, 1000, 32, generator=torch.Generator().manual_seed(0))
    >>> result = copy_rate(torch.cat([train[:20] + 0.01, fresh[:180]]), train=train)
    >>> result.rate, result.copies[0].index == result.copies[0].source
    (0.1, True)
    """
    chosen, (samples, real, unseen) = check_sets(device, 1, generated=generated, train=train, heldout=heldout)
    check_count(len(real), "train", MIN_TRAIN)
    detector = CopyDetector(Views(real), None if unseen is None else Views(unseen), seed, backend, chosen)
    return detector.detect(Views(samples))
