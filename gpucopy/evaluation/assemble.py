"""Runs the statistics on embedded sets and gathers their results into a `Report`."""

import collections
import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

import gpucopy
from gpucopy.embedding.embedded import Embedded
from gpucopy.evaluation import roles
from gpucopy.evaluation.verdict import reach_verdict
from gpucopy.report.result import Audit, CopiedImage, Pair, Report
from gpucopy.settings import Settings
from gpucopy.stats.copies import CopyDetector, CopyRateResult
from gpucopy.stats.ct import CTReference, CTResult
from gpucopy.stats.matching import Matches, Views, closest
from gpucopy.stats.quality import QualityReference
from gpucopy.stats.threshold import NEAR_DUPLICATE

MAX_DEFAULT_AUDIT = 100_000
SHOWN, EXAMPLES, BINS = 24, 6, 40


class RealSide:
    """Everything that depends on the real images alone."""

    def __init__(self, train: Embedded, heldout: Embedded | None, settings: Settings, device: torch.device) -> None:
        self.train, self.heldout, self.settings, self.device = train, heldout, settings, device
        self.has_pixels = all(images.thumbnails is not None for images in (train, heldout) if images)
        self.quality = QualityReference(train.features, settings.backend, device)
        self.ct = None
        if heldout:
            options = settings.cells, settings.pca_dim, settings.seed, settings.backend
            self.ct = CTReference(train.features, heldout.features, *options, device)
        self._detectors: dict[bool, CopyDetector] = {}

    def _views(self, images: Embedded, with_pixels: bool) -> Views:
        # The pixels backbone's features add nothing to its thumbnails.
        redundant = with_pixels and (self.train.made_by or {}).get("backbone") == "pixels"
        return Views(None if redundant else images.features, images.thumbnails if with_pixels else None)

    def _detector(self, with_pixels: bool) -> CopyDetector:
        if with_pixels not in self._detectors:
            train, heldout = (self._views(each, with_pixels) if each else None for each in (self.train, self.heldout))
            assert train
            detector = CopyDetector(train, heldout, self.settings.seed, self.settings.backend, self.device)
            if heldout:
                roles.check_unseen(closest(detector.matcher.chance).scores)
            self._detectors[with_pixels] = detector
        return self._detectors[with_pixels]

    def prepare(self) -> None:
        """Do now, with its checks, the work that would wait for the first samples."""
        if self.ct:  # first, as in `assemble`
            _ = self.ct.partition
        self._detector(self.has_pixels)

    def find_copies(self, samples: Embedded) -> tuple[CopyDetector, CopyRateResult]:
        with_pixels = self.has_pixels and samples.thumbnails is not None
        detector = self._detector(with_pixels)
        return detector, detector.detect(self._views(samples, with_pixels))


def assemble(samples: Embedded, real: RealSide) -> Report:
    # C_T first: its temporary copies are then gone before the largest index is built.
    ct = real.ct.test(samples.features) if real.ct else None
    modified = real.ct.modified_test(samples.features) if real.ct else None
    detector, found = real.find_copies(samples)
    chance = closest(detector.matcher.chance)

    pair = functools.partial(_pair, samples, real.train)
    copies = tuple(pair(copy.index, copy.source, copy.score, copy.by) for copy in found.copies)
    flagged = {copy.index: copy for copy in copies}
    nearest = _closest_pairs(samples, real.train, Matches(found.scores, found.sources), SHOWN)
    sets = {"generated": samples, "train": real.train, "heldout": real.heldout}
    return Report(
        verdict=reach_verdict(found, ct, modified, _variety(found.sources, chance.sources)),
        notes=_notes(found, samples, real.train),
        copy_rate=found.rate,
        copy_rate_interval=found.interval,
        detection_limit=found.detection_limit,
        distinct_sources=found.distinct_sources,
        ct=_number(ct.statistic) if ct else None,
        ct_pvalue=_number(ct.pvalue) if ct else None,
        modified_ct=_number(modified.statistic) if modified else None,
        ct_details=_ct_details(ct, samples) if ct else None,
        audit=_audit(found, chance, detector, real),
        quality=_quality(samples, real) if real.settings.quality else None,
        counts={role: len(images) if images else 0 for role, images in sets.items()},
        skipped={role: images.skipped for role, images in sets.items() if images and images.skipped},
        settings=_settings(samples, real, list(detector.matcher.chance)),
        scores=_histograms(found.scores, chance.scores, top=1.0),
        most_copied=_most_copied(copies),
        closest=tuple(flagged.get(each.index, each) for each in nearest),
        copies=copies,
        images={role: images for role, images in sets.items() if images},
    )


def _notes(found: CopyRateResult, samples: Embedded, train: Embedded) -> list[str]:
    """Signs of a set-up that would hide copies."""
    notes = []
    if found.heldout_copies >= max(10, len(samples) / 100):
        notes.append(f"{found.heldout_copies:,} samples copy held-out images. Are train and heldout swapped?")
    if samples.size and train.size and samples.size != train.size:
        ours, theirs = (f"{width} × {height}" for height, width in (samples.size, train.size))
        notes.append(
            f"The first sample is {ours} and the first training image {theirs}. Whole frames are compared, so "
            "padding, grids or a crop in training can hide copies: see the resize and crop options."
        )
    return notes


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value


def _pair(images: Embedded, train: Embedded, row: int, source: int, score: float, by: str | None = None) -> Pair:
    return Pair(images.position(row), train.position(source), score, by, images.name(row), train.name(source))


def _closest_pairs(images: Embedded, train: Embedded, matches: Matches, count: int) -> tuple[Pair, ...]:
    rows = matches.scores.argsort(stable=True)[:count]
    columns = rows.tolist(), matches.sources[rows].tolist(), matches.scores[rows].tolist()
    return tuple(_pair(images, train, *match) for match in zip(*columns, strict=True))


def _most_copied(copies: tuple[Pair, ...]) -> tuple[CopiedImage, ...]:
    counts = collections.Counter((copy.source, copy.source_name) for copy in copies)
    return tuple(CopiedImage(*source, count) for source, count in counts.most_common(SHOWN))


def _variety(sources: Tensor, real_sources: Tensor) -> float:
    """How many different training images the samples lie nearest to, relative to as many real images."""
    count = min(len(sources), len(real_sources))
    ours, theirs = (len(each[:: len(each) // count][:count].unique()) for each in (sources, real_sources))
    return ours / theirs


def _near_duplicate_share(scores: Tensor) -> float:
    return int((scores <= NEAR_DUPLICATE).sum()) / len(scores)


def _audit(found: CopyRateResult, chance: Matches, detector: CopyDetector, real: RealSide) -> Audit:
    audit = Audit(NEAR_DUPLICATE, _near_duplicate_share(found.scores))
    if real.heldout:
        pairs = _closest_pairs(real.heldout, real.train, chance, EXAMPLES)
        pairs = tuple(pair for pair in pairs if pair.score <= NEAR_DUPLICATE)
        audit = dataclasses.replace(audit, heldout=_near_duplicate_share(chance.scores), heldout_pairs=pairs)
    wanted = real.settings.audit_train
    if len(real.train) <= MAX_DEFAULT_AUDIT if wanted is None else wanted:
        within = closest(detector.matcher.within_train)
        # Each pair turns up from both of its ends.
        once = {frozenset((p.index, p.source)): p for p in _closest_pairs(real.train, real.train, within, 2 * EXAMPLES)}
        pairs = tuple(pair for pair in once.values() if pair.score <= NEAR_DUPLICATE)[:EXAMPLES]
        audit = dataclasses.replace(audit, train=_near_duplicate_share(within.scores), train_pairs=pairs)
    return audit


def _histograms(generated: Tensor, real: Tensor, top: float | None = None) -> dict[str, list[float]]:
    top = top or max(float(generated.max()), float(real.max())) or 1.0
    generated_counts, real_counts = (
        (values / top * BINS).long().clamp(max=BINS - 1).bincount(minlength=BINS).tolist()
        for values in (generated, real)
    )
    return {"edges": [top * n / BINS for n in range(BINS + 1)], "generated": generated_counts, "real": real_counts}


def _ct_details(ct: CTResult, samples: Embedded) -> dict[str, Any]:
    cells = []
    for number, cell in enumerate(ct.cells):
        rows = (ct.generated.cells == number).nonzero()[:EXAMPLES, 0].tolist()
        cells.append(dataclasses.asdict(cell) | {"examples": [samples.position(row) for row in rows]})
    return {
        "z_u": ct.z_u,
        "probability": ct.probability,
        "probability_interval": list(ct.probability_interval),
        "ndb_over": ct.ndb_over,
        "ndb_under": ct.ndb_under,
        "cells": cells,
        "distances": _histograms(ct.generated.overall, ct.heldout.overall),
    }


def _quality(samples: Embedded, real: RealSide) -> dict[str, float]:
    return {
        "frechet_distance": real.quality.frechet_distance(samples.features),
        "kernel_distance": real.quality.kernel_distance(samples.features, seed=real.settings.seed).mean,
        **dataclasses.asdict(real.quality.precision_recall(samples.features)),
    }


def _settings(samples: Embedded, real: RealSide, views: list[str]) -> dict[str, Any]:
    made_by = samples.made_by or real.train.made_by or dict.fromkeys(("backbone", "precision", "weights_digest"))
    chosen = {name: getattr(real.settings, name) for name in ("backend", "seed", "cells", "pca_dim", "resize", "crop")}
    return made_by | chosen | {"device": real.device.type, "matched_by": views, "gpucopy": gpucopy.__version__}
