"""Scores each image against its nearest training image, by features and by pixels."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpucopy.features import check_count
from gpucopy.hardware import exact_math
from gpucopy.randomness import seeded_sample
from gpucopy.search import Index, Neighbours
from gpucopy.search.index import leave_out
from gpucopy.stats.pixels import PixelIndex
from gpucopy.stats.repeats import find_repeats

NEIGHBOURS = 10
BACKGROUND = slice(3, NEIGHBOURS)  # the 4th to 10th nearest
PILE = 0.2  # a background this much tighter than usual consists of duplicates of one image
TWIN = 0.003  # of the 10th neighbour's distance: the same image, but for rounding
MANY_REPEATS = 0.05  # of the training set
MAX_CALIBRATION = 50_000  # training images that stand in for a missing held-out set
MIN_TRAIN = NEIGHBOURS + 1


class Views(NamedTuple):
    """What is compared of a set of images. Either may be missing."""

    features: Tensor | None
    thumbnails: Tensor | None = None


@dataclass(frozen=True)
class Matches:
    """A score is the distance to the nearest training image over the background: 0 for an exact copy."""

    scores: Tensor
    sources: Tensor
    decoy_scores: Tensor | None = None  # of the nearest held-out image, against the same background
    decoys: Tensor | None = None


def closest(by_view: dict[str, Matches]) -> Matches:
    """Each image's best match in any view."""
    scores, view = torch.stack([matches.scores for matches in by_view.values()]).min(0)
    return Matches(scores, torch.stack([matches.sources for matches in by_view.values()]).gather(0, view[None])[0])


class _Gallery:
    def __init__(self, views: Views, backend: str, device: torch.device) -> None:
        self.count = len(next(view for view in views if view is not None))
        self.features = None if views.features is None else Index(views.features, backend, device)
        self.pixels = None if views.thumbnails is None else PixelIndex(views.thumbnails, backend, device)

    def search(self, views: Views, k: int) -> dict[str, Neighbours]:
        """By view, pixels first."""
        found = {}
        if self.features and views.features is not None:
            found["features"] = self.features.search(views.features, k)
        if self.pixels and views.thumbnails is not None:
            suggested = found["features"].indices if found else None
            found = {"pixels": self.pixels.search(views.thumbnails, k, suggested)} | found
        return found


class Matcher:
    """The real images, indexed once, with the scores that real images get by chance."""

    @exact_math()
    def __init__(self, train: Views, heldout: Views | None, seed: int, backend: str, device: torch.device) -> None:
        repeats = find_repeats([view for view in train if view is not None], device)
        self._rows = repeats.first.unique()  # those that are indexed
        # A few repeats are left to PILE, which needs no copy of the set. Many would make every background zero.
        self._repeats = repeats if len(self._rows) < (1 - MANY_REPEATS) * len(repeats.first) else None
        if self._repeats is None:
            self._rows = torch.arange(len(repeats.first), device=device)
        check_count(len(self._rows), "train, without its repeats,", MIN_TRAIN)
        self._train_views, self._device = _select(train, self._rows), device
        self._train = _Gallery(self._train_views, backend, device)
        self._decoys = _Gallery(heldout, backend, device) if heldout else None
        if heldout:
            found = self._train.search(heldout, NEIGHBOURS)
        else:
            found = self._search_others(seeded_sample(self._train.count, MAX_CALIBRATION, seed))
        self._usual = {view: _background(near).sort().values[len(near.indices) // 2] for view, near in found.items()}
        self._calibration = {view: self._score(view, near) for view, near in found.items()}
        self.chance = self._calibration
        if not heldout:
            self.chance = {view: self._score(view, _past_twins(near)) for view, near in found.items()}
        self.train_per_decoy = self._train.count / self._decoys.count if self._decoys else None

    def index_of(self, features: Tensor) -> Index | None:
        """The index that is already built, if it holds just these features."""
        index = self._train.features
        return index if index and index.database is features else None

    def _search_others(self, rows: Tensor) -> dict[str, Neighbours]:
        found = self._train.search(_select(self._train_views, rows), NEIGHBOURS + 1)
        return {view: leave_out(near, rows.to(self._device)) for view, near in found.items()}

    def _score(self, view: str, near: Neighbours, decoy: Neighbours | None = None) -> Matches:
        # Duplicates of an image would hide its copies, and such images are the first to be memorized.
        background, usual = _background(near), self._usual[view]
        background = torch.where(background < PILE * usual, usual, background).clamp(min=1e-300)
        decoys = (decoy.distances[:, 0] / background, decoy.indices[:, 0]) if decoy else ()
        return Matches(near.distances[:, 0] / background, self._rows[near.indices[:, 0]], *decoys)

    @exact_math()
    def match(self, samples: Views) -> dict[str, Matches]:
        decoys = self._decoys.search(samples, min(2, self._decoys.count)) if self._decoys else {}
        found = self._train.search(samples, NEIGHBOURS)
        return {view: self._score(view, near, decoys.get(view)) for view, near in found.items()}

    @functools.cached_property
    @exact_math()
    def within_train(self) -> dict[str, Matches]:
        """Each training image against all others. It costs the square of their number."""
        by_view = self._calibration
        if self._decoys or self._train.count > MAX_CALIBRATION:
            found = self._search_others(torch.arange(self._train.count))
            by_view = {view: self._score(view, near) for view, near in found.items()}
        if self._repeats is None:
            return by_view
        first, last = self._repeats
        indexed, alone = torch.searchsorted(self._rows, first), first == last
        twins = torch.where(first == torch.arange(len(first), device=self._device), last, first)
        return {
            view: Matches(matches.scores[indexed] * alone, torch.where(alone, matches.sources[indexed], twins))
            for view, matches in by_view.items()
        }


def _select(views: Views, rows: Tensor) -> Views:
    """`rows` are distinct and rising, so all of them need no copy."""
    return Views(*(view if view is None or len(view) == len(rows) else view[rows.to(view.device)] for view in views))


def _past_twins(near: Neighbours) -> Neighbours:
    """Look past an image's identical twins: a training set stored twice must not make exact copies pass for chance."""
    twins = (near.distances <= TWIN * near.distances[:, -1:]).sum(1, keepdim=True)
    ranks = (twins + torch.arange(NEIGHBOURS, device=twins.device)).clamp(max=NEIGHBOURS - 1)
    distances = near.distances.gather(1, ranks).masked_fill(twins == NEIGHBOURS, 1)
    return Neighbours(distances, near.indices.gather(1, ranks))


def _background(near: Neighbours) -> Tensor:
    return near.distances[:, BACKGROUND].mean(1)
