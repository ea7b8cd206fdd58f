"""Runs the detector and the statistics on embedded samples, and gathers their results into a `Report`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import gpucopy
from gpucopy.copies.detector import CopyRateResult, Detector
from gpucopy.copies.images import ImageSet
from gpucopy.copies.pairs import Pairs
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.shares import for_showing
from gpucopy.evaluation import records, set_up
from gpucopy.evaluation.real_side import RealSide
from gpucopy.evaluation.verdict import reach_verdict, relative_variety
from gpucopy.report.findings import Audit, Evidence, Label, PageMaterial, Pair, Run
from gpucopy.report.report_page import RELATIVES
from gpucopy.report.result import Report
from gpucopy.stats.ct import MIN_SAMPLES, CTResult
from gpucopy.stats.frechet import frechet_warning

EXAMPLES = 6


def find_copies(samples: Embedded, real: RealSide) -> CopyRateResult:
    detector = real.detector(samples)
    return detector.detect(ImageSet.of(samples, with_pictures=detector.train.thumbnails is not None))


def assemble(
    samples: Embedded, real: RealSide, labels: Sequence[Label | None] | None, logits: Tensor | None, run: Run
) -> Report:
    # C_T first: its temporary copies are then gone before the largest index is built.
    ct, modified, left_out = _ct_tests(samples, real)
    found, detector = find_copies(samples, real), real.detector(samples)
    evidence = _evidence(samples, detector)
    notes = set_up.find_notes(found, samples, real, evidence)

    quality = None
    if real.settings.quality:
        quality, lacking = real.quality.figures(samples.features, real.settings.seed, logits)
        left_out |= lacking
        too_few = frechet_warning(len(samples), len(real.train), samples.features.shape[1])
        notes += [too_few] if too_few and "frechet_distance" in quality else []

    trusted = (None, None) if real.heldout_is_shifted or real.heldout_leaks_badly else (ct, modified)
    variety = relative_variety(found.sources, detector.controls.sources)
    copies = records.copies(found, samples, real.train)
    every_sample = records.every_sample(found, samples, real.train, labels)
    sets = {"generated": samples, "train": real.train, "heldout": real.heldout}
    verified = map(samples.position, found.verified.queries.tolist())
    report = Report(
        verdict=reach_verdict(bool(copies), *trusted, variety),
        problems=set_up.find_problems(found, samples, real, evidence),
        notes=notes,
        left_out=left_out,
        copy_rate=found.rate,
        copy_rate_interval=found.interval,
        detection_limit=found.detection_limit,
        distinct_sources=found.distinct_sources,
        blank=found.blank,
        ct=_number(ct.statistic) if ct else None,
        ct_pvalue=_number(ct.pvalue) if ct else None,
        modified_ct=_number(modified.statistic) if modified else None,
        ct_details=_ct_details(ct, samples) if ct else None,
        audit=_audit(found, detector, real),
        quality=quality,
        counts={role: len(images) if images else 0 for role, images in sets.items()},
        skipped={role: images.skipped for role, images in sets.items() if images and images.skipped},
        settings=_settings(samples, real, detector, evidence),
        scores=records.histograms(found.scores, detector.controls.lowest_scores, top=1.0),
        most_copied=records.most_copied(copies),
        at_risk=records.at_risk(found, samples, real.train, real.clusters if real.audits_train else []),
        closest=records.closest(found, samples, real.train, copies),
        copies=copies,
        groups=records.groups(every_sample),
        samples=every_sample,
        run=run,
    )
    shown = sets | {"train": for_showing(real.train, _pictured_sources(report))}
    page = PageMaterial(
        images={role: images for role, images in shown.items() if images is not None},
        transforms=dict(zip(verified, found.verified.transforms.tolist(), strict=True)),
    )
    return dataclasses.replace(report, page=page)


def _pictured_sources(report: Report) -> list[int]:
    """The positions of all training images that the page may show. One rank draws it, without the others."""
    pairs = *report.copies, *report.closest, *report.audit.heldout_pairs
    at_risk = [position for image in report.at_risk for position in (image.source, *image.duplicates[:RELATIVES])]
    return [pair.source for pair in pairs] + at_risk


def _ct_tests(samples: Embedded, real: RealSide) -> tuple[CTResult | None, CTResult | None, dict[str, str]]:
    """C_T, the modified C_T, and the reason if C_T is left out."""
    if real.why_no_ct or len(samples) < MIN_SAMPLES:
        return None, None, {"C_T": real.why_no_ct or f"it needs at least {MIN_SAMPLES} samples"}
    assert real.ct
    ct, modified = real.ct.test(samples.features), real.ct.modified_test(samples.features)
    if math.isnan(ct.statistic):
        return ct, modified, {"C_T": f"no cell of similar images holds {MIN_SAMPLES} samples"}
    no_cell = {"Modified C_T": f"no cell of similar samples holds {MIN_SAMPLES} training images"}
    return ct, modified, no_cell if math.isnan(modified.statistic) else {}


def _evidence(samples: Embedded, detector: Detector) -> Evidence:
    if detector.train.thumbnails is None:
        return "features"
    both = ImageSet.of(samples), detector.train
    if all(images.has("patches") for images in both):
        return "patches"
    return "details" if all(images.has("luminance") for images in both) else "thumbnails"


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value


def _audit(found: CopyRateResult, detector: Detector, real: RealSide) -> Audit:
    audit = Audit(detector.gallery.duplicate_threshold, found.near_duplicates / len(found.scores))
    if real.heldout and real.leaks is not None:
        examples = records.pairs_by_score(real.heldout, real.train, real.leaks)[:EXAMPLES]
        audit = dataclasses.replace(audit, heldout=len(real.leaks) / len(real.heldout), heldout_pairs=examples)
    if real.audits_train:
        share = sum(map(len, real.clusters)) / len(real.train)
        audit = dataclasses.replace(audit, train=share, train_pairs=_train_pairs(real))
    return audit


def _train_pairs(real: RealSide) -> tuple[Pair, ...]:
    """One pair from each of the largest clusters. An exact repeat is never compared, and scores 0."""
    detector = real.detector()
    found: Pairs = detector.within_train.pairs.duplicates().best_of_each_query()
    rows = detector.distinct_rows[found.queries]
    pairs = []
    for keeper, second, *others in real.clusters[:EXAMPLES]:
        compared = torch.isin(rows, rows.new_tensor([keeper, second, *others])).nonzero()[:1, 0].tolist()
        match = [(int(rows[at]), int(found.sources[at]), float(found.mismatches[at])) for at in compared]
        row, source, score = match[0] if match else (second, keeper, 0.0)
        pairs.append(records.pair(real.train, row, real.train, source, score))
    return tuple(pairs)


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
        "distances": records.histograms(ct.generated.overall, ct.heldout.overall),
    }


def _settings(samples: Embedded, real: RealSide, detector: Detector, evidence: Evidence) -> dict[str, Any]:
    made_by = samples.made_by or real.train.made_by or dict.fromkeys(("backbone", "precision", "weights_digest"))
    chosen = {name: getattr(real.settings, name) for name in ("backend", "seed", "cells", "pca_dim", "resize", "crop")}
    compared = {"matched_by": list(detector.controls.scores), "evidence": evidence}
    return made_by | chosen | compared | {"device": real.device.type, "gpucopy": gpucopy.__version__}
