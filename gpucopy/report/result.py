"""The result of an evaluation, and its stored form."""

import dataclasses
import html
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gpucopy.embedding.embedded import Embedded
from gpucopy.report import page, summary
from gpucopy.storage import PathLike, check_version, to_csv, to_json, write_files

FORMAT, VERSION = "gpucopy-report", 1

Verdict = Literal["copying", "overfitting", "low diversity", "underfitting", "nothing found"]


@dataclass(frozen=True)
class Pair:
    """An image and the training image that it is nearest to."""

    index: int  # its position in its own set
    source: int  # in train
    score: float  # 0 for an exact copy, near 1 for an unrelated image
    by: str | None  # what flagged it as a copy: "pixels", "features" or "ball"; None if nothing did
    name: str
    source_name: str


@dataclass(frozen=True)
class CopiedImage:
    source: int
    name: str
    copies: int


@dataclass(frozen=True)
class Audit:
    """The share of each set that scores at most `threshold` against a training image; None where not measured."""

    threshold: float
    generated: float
    heldout: float | None = None
    train: float | None = None
    heldout_pairs: tuple[Pair, ...] = ()
    train_pairs: tuple[Pair, ...] = ()


@dataclass(frozen=True, repr=False)
class Report:
    """`print` it for a summary, `save` it for the page. docs/report.md describes each field."""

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
    images: dict[str, Embedded] = field(default_factory=dict, compare=False)  # for the page; not stored

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        return (
            f'<iframe srcdoc="{html.escape(self.to_html())}" sandbox style="width:100%;height:720px;border:0"></iframe>'
        )

    def to_dict(self) -> dict[str, Any]:
        """What report.json holds."""
        stored = {name: value for name, value in vars(self).items() if name != "images"}
        return json.loads(json.dumps({"format": FORMAT, "version": VERSION} | stored, default=vars))

    def metrics(self) -> dict[str, float]:
        """The figures as a flat dict for any logger. One that could not be computed is left out."""
        figures = {"copy_rate": self.copy_rate, "ct": self.ct, "modified_ct": self.modified_ct}
        return {name: value for name, value in figures.items() if value is not None} | (self.quality or {})

    def to_html(self) -> str:
        return page.render_report(self)

    def save(self, folder: PathLike) -> None:
        """Write report.json, report.html and copies.csv. Each replaces an older one only once all are whole."""
        copies = to_csv([column.name for column in dataclasses.fields(Pair)], map(vars, self.copies))
        write_files(
            folder, {"report.json": to_json(self.to_dict()), "report.html": self.to_html(), "copies.csv": copies}
        )

    @classmethod
    def load(cls, path: PathLike) -> "Report":
        """Read a report.json, or the folder that holds it. Only the page keeps the pictures."""
        path = Path(path, "report.json") if Path(path).is_dir() else Path(path)
        stored = json.loads(path.read_bytes())
        check_version(stored, FORMAT, VERSION, path)
        del stored["format"], stored["version"]
        audit = stored["audit"]
        for owner, name in (stored, "copies"), (stored, "closest"), (audit, "heldout_pairs"), (audit, "train_pairs"):
            owner[name] = tuple(Pair(**pair) for pair in owner[name])
        stored["most_copied"] = tuple(CopiedImage(**image) for image in stored["most_copied"])
        return cls(**stored | {"audit": Audit(**audit), "copy_rate_interval": tuple(stored["copy_rate_interval"])})
