"""Decides which samples are copies: those that verification confirms, and those that score better than chance."""

import functools
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpucopy.copies.controls import Controls, RealScores, past_duplicates
from gpucopy.copies.gallery import Gallery, Matches
from gpucopy.copies.images import ImageSet
from gpucopy.copies.pairs import Grade, Kind, Pairs
from gpucopy.copies.scores import FARTHEST, NEIGHBOURS
from gpucopy.distributed.sharded import Sharded
from gpucopy.features import Features, check_sets
from gpucopy.hardware import Device, exact_math
from gpucopy.randomness import seeded_sample
from gpucopy.search import Index
from gpucopy.stats import calibration
from gpucopy.stats.balls import BallRule

MAX_CONTROLS = 10_000  # training images that are scored against the others
FEW_DIMENSIONS = 4.5  # above this, the power law behind `BallRule` is too rough to trust
SOME_AGREEMENT = 0.05  # the share of the frame that must agree before a match by features can be a likely copy

_KINDS: dict[int, Kind] = {Grade.WHOLE: "whole", Grade.PARTIAL: "partial", Grade.LIKELY: "likely"}


@dataclass(frozen=True)
class Match:
    index: int  # in generated
    source: int  # in train
    score: float  # 0 for an exact copy, near 1 for an unrelated image
    by: str  # "pixels", "features" or "ball"
    kind: Kind
    area: float  # the share of the sample's frame that was verified to show the source


@dataclass(frozen=True)
class CopyRateResult:
    rate: float
    interval: tuple[float, float]  # 95%
    detection_limit: float  # a smaller share of samples could be weak matches, and yet go unflagged
    distinct_sources: int
    heldout_copies: int  # samples that copy a held-out image instead, which suggests swapped roles
    blank: int  # samples that show nothing
    near_duplicates: int  # samples that are as close to a training image as duplicates among real images are
    copies: tuple[Match, ...] = field(repr=False)  # verified ones first, then closest first
    scores: Tensor = field(repr=False, compare=False)  # of every sample, flagged or not
    sources: Tensor = field(repr=False, compare=False)
    verified: Pairs = field(repr=False, compare=False)  # the whole and partial copies, with their alignments


class Detector:
    """The real side of the copy rate, prepared once.

    `train` may end in other renderings of its images; `owners` then gives the image that each row shows.
    """

    def __init__(
        self,
        train: ImageSet,
        heldout: ImageSet | None,
        seed: int,
        backend: str,
        device: torch.device,
        owners: Tensor | None = None,
    ) -> None:
        self.train, self.heldout, self.seed, self.backend, self.device = train, heldout, seed, backend, device
        self.gallery = Gallery(train, backend, device, owners)
        rows = torch.arange(len(train), device=device)
        self.distinct_rows = rows[self.gallery.owner_of_row == rows]

    @functools.cached_property
    def within_train(self) -> Matches:
        """Each of `distinct_rows` against all other training images. It costs the square of their number."""
        return self._match_others(self.distinct_rows)

    @functools.cached_property
    def heldout_matches(self) -> Matches | None:
        return None if self.heldout is None else self.gallery.match(self.heldout)

    @functools.cached_property
    @exact_math()
    def controls(self) -> Controls:
        rows = self.distinct_rows[seeded_sample(len(self.distinct_rows), MAX_CONTROLS, self.seed).to(self.device)]
        matches = self.within_train if len(rows) == len(self.distinct_rows) else self._match_others(rows)
        heldout: dict[str, RealScores] | None = None
        if self.heldout is not None and self.heldout_matches:
            heldout = past_duplicates(self.heldout_matches, ~self.heldout.are_blank(self.device))
        return Controls(past_duplicates(matches, ~self.train[rows].are_blank(self.device)), heldout)

    def _match_others(self, rows: Tensor) -> Matches:
        return self.gallery.match(self.train if len(rows) == len(self.train) else self.train[rows], own=rows)

    @exact_math()
    def detect(self, samples: ImageSet) -> CopyRateResult:
        matches = self.gallery.match(samples, thorough=True)
        best = matches.pairs.best_of_each_query()
        certain = best[best.grades >= Grade.LIKELY]
        verdicts = _Verdicts(matches)
        verdicts.add_pairs(certain, by=next(iter(matches.rankings)))

        is_blank = samples.are_blank(self.device) & ~verdicts.is_copy
        detection_limit = self._flag_weak_matches(samples, matches, best, verdicts, ~verdicts.is_copy & ~is_blank)
        if "pixels" not in matches.rankings and self._ball_rule:
            in_balls = self._ball_rule.copies(self._index(samples.features))
            verdicts.add_likely(in_balls.nonzero()[:, 0], "features", by="ball")

        copies = verdicts.copies()
        likely = sum(copy.kind == "likely" for copy in copies)
        return CopyRateResult(
            rate=len(copies) / len(samples),
            interval=calibration.wilson_interval(len(copies), len(samples), doubtful=likely),
            detection_limit=detection_limit,
            distinct_sources=len({copy.source for copy in copies}),
            heldout_copies=self._count_heldout_copies(samples, ~verdicts.is_copy & ~is_blank),
            blank=int(is_blank.sum()),
            near_duplicates=len(best.duplicates()),
            copies=copies,
            scores=verdicts.scores,
            sources=verdicts.sources,
            verified=best[best.grades >= Grade.PARTIAL],
        )

    def _flag_weak_matches(
        self, samples: ImageSet, matches: Matches, best: Pairs, verdicts: "_Verdicts", undecided: Tensor
    ) -> float:
        """Calibrate the undecided samples in each view. Returns the detection limit."""
        is_certain = verdicts.is_copy
        rows = (undecided | is_certain).nonzero()[:, 0]
        level = calibration.FALSE_ALARMS / len(matches.rankings)
        beats_every_control = torch.zeros_like(undecided)
        fewest = 1
        for view, ranking in matches.rankings.items():
            scores, controls = ranking.scores, self.controls.scores[view]
            if view == "features":
                scores = scores.masked_fill(self._only_look_alike(samples, ranking.sources[:, 0], best), torch.inf)
            scores = scores.masked_fill(is_certain, -torch.inf)
            flags = calibration.flag(scores[rows], ranking.sources[rows, 0], controls, level, FARTHEST)
            verdicts.add_likely(rows[flags], view, by=view)
            lowest_control = float(controls[0]) if len(controls) else math.inf
            beats_every_control |= scores < min(FARTHEST, lowest_control)
            fewest = max(fewest, calibration.fewest_detectable(len(samples), len(controls), level) or len(samples))
        # Many weak matches of a few images count as few, so they can go unflagged in any number.
        unflagged = int((beats_every_control & undecided & ~verdicts.is_copy).sum())
        return min(1.0, max(fewest, unflagged + 1) / len(samples))

    def _only_look_alike(self, samples: ImageSet, sources: Tensor, best: Pairs) -> Tensor:
        """Features also match a subject in a new pose. Where patches could align a pair, something must agree."""
        rows = torch.arange(len(samples), device=self.device)
        can_align = samples.has("patches") and self.train.has("patches")
        were_aligned = samples.are_large(rows) & self.train.are_large(sources) & can_align
        return were_aligned & ~torch.isin(rows, best.queries[best.areas >= SOME_AGREEMENT])

    def _count_heldout_copies(self, samples: ImageSet, undecided: Tensor) -> int:
        if self.heldout is None or not undecided.any():
            return 0
        pairs = self._heldout_gallery.match(samples[undecided.nonzero()[:, 0]]).pairs
        return len(pairs.queries[pairs.grades >= Grade.LIKELY].unique())

    @functools.cached_property
    def _heldout_gallery(self) -> Gallery:
        assert self.heldout is not None
        return Gallery(self.heldout, self.backend, self.device)

    @functools.cached_property
    def _ball_rule(self) -> BallRule | None:
        """The rule of Bhattacharjee et al., where it holds: in few dimensions, and if it clears the held-out data."""
        index = self.gallery.feature_index
        if index is None or len(index.table) <= NEIGHBOURS or self.gallery.dimension > FEW_DIMENSIONS:
            return None
        rule = BallRule(self._index(index.table), max(1, round(self.gallery.dimension)))
        flags_heldout = self.heldout is not None and rule.copies(self._index(self.heldout.features)).any()
        return None if flags_heldout else rule

    def _index(self, features: Sharded | None) -> Index:
        """The ball rule needs whole sets, so each rank gathers them and applies it by itself."""
        assert features is not None
        return Index(features.whole(), self.backend, self.device)


class _Verdicts:
    """Each sample's source, score and grade. They start as those of its closest match in any view."""

    def __init__(self, matches: Matches) -> None:
        self._rankings = matches.rankings
        self.scores, view = torch.stack([ranking.scores for ranking in matches.rankings.values()]).min(0)
        nearest = torch.stack([ranking.sources[:, 0] for ranking in matches.rankings.values()])
        self.sources = nearest.gather(0, view[None])[0]
        self._grades = torch.zeros_like(self.sources)
        self._areas = torch.zeros_like(self.scores)
        self._by: dict[int, str] = {}

    @property
    def is_copy(self) -> Tensor:
        return self._grades >= Grade.LIKELY

    def add_pairs(self, pairs: Pairs, by: str) -> None:
        rows = pairs.queries
        self.scores[rows] = torch.minimum(self.scores[rows], pairs.mismatches.double())
        self.sources[rows], self._grades[rows], self._areas[rows] = pairs.sources, pairs.grades, pairs.areas
        self._by |= dict.fromkeys(rows.tolist(), by)

    def add_likely(self, rows: Tensor, view: str, by: str) -> None:
        rows, ranking = rows[~self.is_copy[rows]], self._rankings[view]
        self.scores[rows], self.sources[rows] = ranking.scores[rows], ranking.sources[rows, 0]
        self._grades[rows] = Grade.LIKELY
        self._by |= dict.fromkeys(rows.tolist(), by)

    def copies(self) -> tuple[Match, ...]:
        rows = self.is_copy.nonzero()[:, 0]
        columns = (column[rows].tolist() for column in (self.sources, self.scores, self._grades, self._areas))
        copies = [
            Match(row, source, score, self._by[row], _KINDS[grade], area)
            for row, source, score, grade, area in zip(rows.tolist(), *columns, strict=True)
        ]
        return tuple(sorted(copies, key=lambda copy: (copy.kind == "likely", copy.score, copy.index)))


def copy_rate(
    generated: Features,
    *,
    train: Features,
    heldout: Features | None = None,
    seed: int = 0,
    backend: str = "auto",
    device: Device = None,
) -> CopyRateResult:
    """The share of generated samples that copy a training point, and which they are, from features alone.

    A sample's score is its distance to the nearest training point over the mean distance to the 4th to 10th. One
    that all but equals a training point is a copy by itself. Others are flagged where low scores are commoner than
    among real points. In few dimensions, the balls of `data_copy_detect` count too. Without pictures no pair can be
    verified, so every copy's kind is "likely".

    >>> train, fresh = torch.randn(2, 1000, 32, generator=torch.Generator().manual_seed(0))
    >>> result = copy_rate(torch.cat([train[:20] + 0.01, fresh[:180]]), train=train)
    >>> result.rate, result.copies[0].index == result.copies[0].source
    (0.1, True)
    """
    chosen, (samples, real, unseen) = check_sets(device, 1, generated=generated, train=train, heldout=heldout)
    heldout_set = None if unseen is None else ImageSet(Sharded.of(unseen))
    detector = Detector(ImageSet(Sharded.of(real)), heldout_set, seed, backend, chosen)
    return detector.detect(ImageSet(Sharded.of(samples)))
