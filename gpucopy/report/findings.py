"""What an evaluation found. docs/report.md describes each field."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from gpucopy.copies.pairs import PLACES, Kind
from gpucopy.embedding.embedded import Embedded

Verdict = Literal["copying", "overfitting", "low diversity", "underfitting", "nothing found"]
Label = str | int | float
IN_MEMORY = "given in memory"

# What the real images and the samples both held, from least to most: that decides what could be looked for.
Evidence = Literal["features", "thumbnails", "details", "patches"]


@dataclass(frozen=True)
class Pair:
    """An image and the training image that it copies, or else is nearest to."""

    index: int  # its position in its own set
    source: int  # in train
    score: float  # 0 for an exact copy, near 1 for an unrelated image
    by: str | None  # what flagged it as a copy: "pixels", "features" or "ball"; None if nothing did
    name: str
    source_name: str
    kind: Kind | None = None  # None if it is not a copy
    area: float = 0.0  # the share of its frame that was verified to show the source
    region: str | None = field(default=None, repr=False)  # that part, as `mask` in hexadecimal

    @property
    def mask(self) -> np.ndarray:
        """bool (24, 24), laid over the whole frame: where it was verified to show the source."""
        packed = np.frombuffer(bytes.fromhex(self.region or ""), np.uint8)
        return np.unpackbits(packed, count=PLACES**2).reshape(PLACES, PLACES) > 0 if self.region else _NOWHERE


_NOWHERE = np.broadcast_to(False, (PLACES, PLACES))


@dataclass(frozen=True, slots=True)
class Sample:
    index: int
    name: str
    group: Label | None
    source: int  # the training image that it copies, or else is nearest to
    source_name: str
    score: float
    is_copy: bool
    kind: Kind | None
    area: float
    # For a sample that gpucopy drew: seed torch, ask for a batch of this size, and take this position.
    seed: int | None = None
    batch_size: int | None = None
    batch_position: int | None = None


@dataclass(frozen=True)
class Group:
    label: Label
    samples: int
    copies: int
    rate: float
    interval: tuple[float, float]  # 95%


@dataclass(frozen=True)
class CopiedImage:
    source: int
    name: str
    copies: int


@dataclass(frozen=True)
class ImageAtRisk:
    """A training picture that samples copy, or that occurs several times, which is what makes models copy."""

    source: int
    name: str
    copies: tuple[int, ...]  # the samples that copy it or one of its duplicates
    duplicates: tuple[int, ...]  # in train


@dataclass(frozen=True)
class Audit:
    """The share of each set that are near-duplicates of a training image; None where that was not measured."""

    threshold: float  # the highest score that a near-duplicate may have
    generated: float
    heldout: float | None = None
    train: float | None = None
    heldout_pairs: tuple[Pair, ...] = ()
    train_pairs: tuple[Pair, ...] = ()


@dataclass(frozen=True)
class Run:
    """Where a result came from."""

    title: str | None = None
    date: str | None = None
    data: dict[str, str] = field(default_factory=dict)  # each role's path, or IN_MEMORY

    def name_by(self, role: str) -> str:
        """The title, or else the path of this role's images, if there is one."""
        path = self.data.get(role, IN_MEMORY)
        return self.title or ("" if path == IN_MEMORY else path)


@dataclass(frozen=True)
class PageMaterial:
    """What only the page shows. It is not stored."""

    images: dict[str, Embedded] = field(default_factory=dict)  # by role
    transforms: dict[int, list[list[float]]] = field(default_factory=dict)  # from each verified copy to its source
    command: str | None = None


@dataclass(frozen=True, repr=False)
class Findings:
    verdict: Verdict
    notes: list[str]
    copy_rate: float
    copy_rate_interval: tuple[float, float]
    detection_limit: float
    distinct_sources: int
    ct: float | None
    ct_pvalue: float | None
    modified_ct: float | None
    ct_details: dict[str, Any] | None
    audit: Audit
    quality: dict[str, float] | None
    counts: dict[str, int]
    skipped: dict[str, dict[str, str]]
    settings: dict[str, Any]
    scores: dict[str, list[float]]
    most_copied: tuple[CopiedImage, ...]
    closest: tuple[Pair, ...]
    copies: tuple[Pair, ...]
    # Version 1 of the stored form has none of the rest.
    problems: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    blank: int = 0
    is_private: bool = False
    at_risk: tuple[ImageAtRisk, ...] = ()
    groups: dict[Label, Group] = field(default_factory=dict)
    samples: tuple[Sample, ...] = ()
    run: Run = field(default_factory=Run, compare=False)
    page: PageMaterial = field(default_factory=PageMaterial, compare=False)

    @property
    def images(self) -> dict[str, Embedded]:
        return self.page.images

    def private(self) -> Self:
        """The same findings with no picture, and with positions in place of names.

        Samples' names and groups go too: they often hold a prompt, and a prompt may be a training image's caption.
        """

        def unnamed(records: tuple[Any, ...], **blanks: Any) -> tuple[Any, ...]:
            return tuple(dataclasses.replace(record, name="", **blanks) for record in records)

        numbered = {label: f"group {number}" for number, label in enumerate(self.groups, 1)}
        samples = tuple(
            dataclasses.replace(sample, name="", source_name="", group=numbered.get(sample.group))  # type: ignore[arg-type]
            for sample in self.samples
        )
        audit = dataclasses.replace(
            self.audit,
            heldout_pairs=unnamed(self.audit.heldout_pairs, source_name=""),
            train_pairs=unnamed(self.audit.train_pairs, source_name=""),
        )
        return dataclasses.replace(
            self,
            is_private=True,
            audit=audit,
            skipped={role: unnamed_skips(len(skipped)) for role, skipped in self.skipped.items()},
            most_copied=unnamed(self.most_copied),
            at_risk=unnamed(self.at_risk),
            closest=unnamed(self.closest, source_name=""),
            copies=unnamed(self.copies, source_name=""),
            groups={name: dataclasses.replace(self.groups[label], label=name) for label, name in numbered.items()},
            samples=samples,
            run=Run(self.run.title, self.run.date),
            page=PageMaterial(),
        )


def unnamed_skips(count: int) -> dict[str, str]:
    """A decoder's reason can quote the file's path."""
    return {f"image {number}": "it cannot be read" for number in range(1, count + 1)}
