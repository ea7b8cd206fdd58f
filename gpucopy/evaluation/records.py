"""Turns the detector's rows into the report's records, which give positions and names."""

import collections
from collections.abc import Sequence

import numpy as np
import torch

from gpucopy.copies.detector import CopyRateResult
from gpucopy.copies.pairs import Pairs
from gpucopy.embedding.embedded import Embedded
from gpucopy.report.findings import CopiedImage, Group, ImageAtRisk, Label, Pair, Sample
from gpucopy.stats.calibration import wilson_interval

SHOWN = 24


def pair(
    images: Embedded, row: int, train: Embedded, source: int, score: float, by: str | None = None, **rest: object
) -> Pair:
    names = images.name(row), train.name(source)
    return Pair(images.position(row), train.position(source), score, by, *names, **rest)  # type: ignore[arg-type]


def pairs_by_score(images: Embedded, train: Embedded, found: Pairs) -> tuple[Pair, ...]:
    ordered = found[found.mismatches.argsort(stable=True)]
    columns = ordered.queries.tolist(), ordered.sources.tolist(), ordered.mismatches.tolist()
    return tuple(pair(images, row, train, source, score) for row, source, score in zip(*columns, strict=True))


def copies(found: CopyRateResult, samples: Embedded, train: Embedded) -> tuple[Pair, ...]:
    packed = np.packbits(found.verified.regions.flatten(1).cpu().numpy(), axis=1)
    regions = {row: bits.tobytes().hex() for row, bits in zip(found.verified.queries.tolist(), packed, strict=True)}
    return tuple(
        pair(
            samples,
            each.index,
            train,
            each.source,
            each.score,
            each.by,
            kind=each.kind,
            area=each.area,
            region=regions.get(each.index),
        )
        for each in found.copies
    )


def every_sample(
    found: CopyRateResult, samples: Embedded, train: Embedded, labels: Sequence[Label | None] | None
) -> tuple[Sample, ...]:
    copy_of = {copy.index: copy for copy in found.copies}
    records = []
    for row, (source, score) in enumerate(zip(found.sources.tolist(), found.scores.tolist(), strict=True)):
        position, copy = samples.position(row), copy_of.get(row)
        sample = Sample(
            index=position,
            name=samples.name(row),
            group=None if labels is None else labels[position],
            source=train.position(source),
            source_name=train.name(source),
            score=score,
            is_copy=copy is not None,
            kind=copy.kind if copy else None,
            area=copy.area if copy else 0.0,
            **samples.draws[position]._asdict() if samples.draws else {},
        )
        records.append(sample)
    return tuple(records)


def closest(found: CopyRateResult, samples: Embedded, train: Embedded, copied: tuple[Pair, ...]) -> tuple[Pair, ...]:
    """The lowest scores, flagged or not."""
    flagged = {copy.index: copy for copy in copied}
    rows = found.scores.argsort(stable=True)[:SHOWN]
    columns = rows.tolist(), found.sources[rows].tolist(), found.scores[rows].tolist()
    nearest = (pair(samples, row, train, source, score) for row, source, score in zip(*columns, strict=True))
    return tuple(flagged.get(each.index, each) for each in nearest)


def groups(records: tuple[Sample, ...]) -> dict[Label, Group]:
    """Ranked by the lower end of the interval. Which samples are copies was decided for all groups together."""
    members = collections.defaultdict(list)
    for sample in records:
        if sample.group is not None:
            members[sample.group].append(sample.kind)
    ranked = []
    for label, kinds in members.items():
        copied = len(kinds) - kinds.count(None)
        interval = wilson_interval(copied, len(kinds), doubtful=kinds.count("likely"))
        ranked.append(Group(label, len(kinds), copied, copied / len(kinds), interval))
    ranked.sort(key=lambda group: (-group.interval[0], -group.rate))
    return {group.label: group for group in ranked}


def most_copied(copied: tuple[Pair, ...]) -> tuple[CopiedImage, ...]:
    counts = collections.Counter((copy.source, copy.source_name) for copy in copied)
    return tuple(CopiedImage(*source, count) for source, count in counts.most_common(SHOWN))


def at_risk(
    found: CopyRateResult, samples: Embedded, train: Embedded, clusters: list[list[int]]
) -> tuple[ImageAtRisk, ...]:
    """By their copies, and then by their duplicates. A cluster of duplicates counts as one picture."""
    duplicates = {keeper: others for keeper, *others in clusters}
    keeper_of = {row: keeper for keeper, others in duplicates.items() for row in others}
    copied: dict[int, list[int]] = {keeper: [] for keeper in duplicates}
    for copy in found.copies:
        copied.setdefault(keeper_of.get(copy.source, copy.source), []).append(copy.index)

    ranked = sorted(copied, key=lambda row: (-len(copied[row]), -len(duplicates.get(row, ())), row))
    return tuple(
        ImageAtRisk(
            source=train.position(row),
            name=train.name(row),
            copies=tuple(map(samples.position, copied[row])),
            duplicates=tuple(map(train.position, duplicates.get(row, ()))),
        )
        for row in ranked[:SHOWN]
    )


def histograms(
    generated: torch.Tensor, real: torch.Tensor, top: float | None = None, bins: int = 40
) -> dict[str, list[float]]:
    top = top or float(torch.cat([generated, real]).max()) or 1.0

    def counts(values: torch.Tensor) -> list[float]:
        return (values / top * bins).clamp(max=bins - 1).long().bincount(minlength=bins).tolist()

    edges = [top * number / bins for number in range(bins + 1)]
    return {"edges": edges, "generated": counts(generated), "real": counts(real)}
