"""Everything that depends on the real images alone. Each part is computed when it is first needed, and kept."""

import functools

import torch
from torch import Tensor

from gpucopy.copies.clusters import find_clusters
from gpucopy.copies.controls import SMALL_EFFECT, differ
from gpucopy.copies.detector import Detector
from gpucopy.copies.images import ImageSet
from gpucopy.copies.pairs import Pairs
from gpucopy.embedding.cache import cache_folder
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.shares import divided, spooled
from gpucopy.hardware import exact_math
from gpucopy.randomness import seeded_sample
from gpucopy.settings import Settings
from gpucopy.stats.ct import MIN_SAMPLES, CTReference
from gpucopy.stats.quality import QualityReference

MAX_DEFAULT_AUDIT = 100_000  # comparing the training images with each other costs the square of their number
SPREAD_POINTS = 2000  # enough to find a small effect


class RealSide:
    """If `train` is divided among ranks, all of them ask for the same parts, in the same order."""

    def __init__(self, train: Embedded, heldout: Embedded | None, settings: Settings, device: torch.device) -> None:
        self.train, self.heldout, self.settings, self.device = train, heldout, settings, device
        self.has_pictures = all(images.thumbnails is not None for images in (train, heldout) if images)
        heldout_features = heldout.features if heldout else None
        gather = functools.partial(spooled, folder=cache_folder() if settings.cache else None)
        self.quality = QualityReference(train.table("features"), settings.backend, device, heldout_features, gather)
        self._detectors: dict[bool, Detector] = {}

    def detector(self, samples: Embedded | None = None) -> Detector:
        """Pictures are compared if every set has them, and otherwise features."""
        with_pictures = self.has_pictures and (samples is None or samples.thumbnails is not None)
        if with_pictures not in self._detectors:
            searched, owners = self.train.with_variants()
            train = ImageSet.of(searched, with_pictures)
            heldout = ImageSet.of(divided(self.heldout, self.train.ranks), with_pictures) if self.heldout else None
            options = self.settings.seed, self.settings.backend, self.device
            self._detectors[with_pictures] = Detector(train, heldout, *options, owners)
        return self._detectors[with_pictures]

    @property
    def why_no_ct(self) -> str | None:
        if self.heldout is None:
            return "it needs held-out images"
        if min(len(self.train), len(self.heldout)) < max(MIN_SAMPLES, self.settings.cells):
            return f"it needs at least {max(MIN_SAMPLES, self.settings.cells)} training and held-out images"
        return None

    @functools.cached_property
    def ct(self) -> CTReference | None:
        if self.heldout is None or self.why_no_ct:
            return None
        options = self.settings.cells, self.settings.pca_dim, self.settings.seed, self.settings.backend
        return CTReference(self.train.table("features"), self.heldout.features, *options, self.device)

    @property
    def audits_train(self) -> bool:
        wanted = self.settings.audit_train
        return len(self.train) <= MAX_DEFAULT_AUDIT if wanted is None else wanted

    @functools.cached_property
    def clusters(self) -> list[list[int]]:
        """Of duplicate training rows."""
        return find_clusters(self.detector(), len(self.train))

    @functools.cached_property
    def leaks(self) -> Pairs | None:
        """Each held-out row that duplicates a training row."""
        matches = self.detector().heldout_matches
        return matches.pairs.duplicates().best_of_each_query() if matches else None

    @functools.cached_property
    def heldout_is_shifted(self) -> bool:
        """Whether the held-out images come from another distribution than the training images."""
        return self.detector().controls.heldout_is_shifted or self._spreads_differ()

    @property
    def heldout_leaks_badly(self) -> bool:
        """Leaked images are at distance zero, so they move C_T's probability by half their share."""
        return self.heldout is not None and len(self.leaks or ()) / len(self.heldout) / 2 > SMALL_EFFECT

    @exact_math()
    def _spreads_differ(self) -> bool:
        """Compares distances from the features' mean. Correlations of pixels ignore brightness, but C_T does not."""
        if self.heldout is None:
            return False

        def some(images: Embedded) -> Tensor:
            rows = seeded_sample(len(images), SPREAD_POINTS, self.settings.seed)
            return images.table("features").take(rows).to(self.device)

        ours, theirs = some(self.train), some(self.heldout)
        spreads = torch.cat([ours, theirs.to(ours.dtype)])
        spreads = (spreads - spreads.mean(0)).norm(dim=1)
        return differ(spreads[: len(ours)], spreads[len(ours) :])
