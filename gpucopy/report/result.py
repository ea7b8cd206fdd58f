"""The report that users get: its findings, with their text, their page and their stored form."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from gpucopy.report import page, summary
from gpucopy.report.findings import Audit, CopiedImage, Findings, Group, ImageAtRisk, Pair, Run, Sample
from gpucopy.report.report_page import render_report
from gpucopy.storage import PathLike, check_version, to_csv, to_json, write_files

FORMAT, VERSION = "gpucopy-report", 2

SAMPLE_COLUMNS = [column.name for column in dataclasses.fields(Sample)]
COPY_COLUMNS = [column.name for column in dataclasses.fields(Pair) if column.name != "region"]


class Report(Findings):
    """`print` it for a summary, and `save` it for the page. docs/report.md describes each field."""

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return page.in_frame(self.to_html())

    def metrics(self) -> dict[str, float]:
        """The figures as a flat dict for any logger. One that could not be computed is left out."""
        figures = {"copy_rate": self.copy_rate, "ct": self.ct, "modified_ct": self.modified_ct}
        return {name: value for name, value in figures.items() if value is not None} | (self.quality or {})

    def to_dict(self) -> dict[str, Any]:
        """What report.json holds. The samples are stored by column, which is a third of the size."""
        stored = {"format": FORMAT, "version": VERSION} | vars(self.run) | vars(self)
        del stored["run"], stored["page"]
        stored["groups"] = list(self.groups.values())
        stored["samples"] = {name: [getattr(sample, name) for sample in self.samples] for name in SAMPLE_COLUMNS}
        return json.loads(json.dumps(stored, default=vars))

    def to_html(self) -> str:
        return render_report(self)

    def save(self, folder: PathLike, private: bool = False) -> None:
        """Write report.html, report.json, copies.csv and samples.csv. Each replaces an older one once all are whole.

        With `private`, they hold no picture, and no name, path or caption of any image.
        """
        report = self.private() if private else self
        samples = ({name: getattr(sample, name) for name in SAMPLE_COLUMNS} for sample in report.samples)
        texts = {
            "report.json": to_json(report.to_dict()),
            "report.html": report.to_html(),
            "copies.csv": to_csv(COPY_COLUMNS, map(vars, report.copies)),
            "samples.csv": to_csv(SAMPLE_COLUMNS, samples),
        }
        write_files(folder, texts)

    @classmethod
    def load(cls, path: PathLike) -> "Report":
        """Read a report.json, or the folder that holds it. Only the page keeps the pictures and the command."""
        path = Path(path).expanduser()
        path = path / "report.json" if path.is_dir() else path
        stored = json.loads(path.read_bytes())
        check_version(stored, FORMAT, VERSION, path)
        del stored["format"], stored["version"]

        audit = stored["audit"]
        for owner, name in (stored, "copies"), (stored, "closest"), (audit, "heldout_pairs"), (audit, "train_pairs"):
            owner[name] = tuple(map(_load_pair, owner[name]))
        groups = [_load(Group, group) for group in stored.get("groups", [])]
        columns = stored.get("samples", {})
        stored |= {
            "audit": Audit(**audit),
            "copy_rate_interval": tuple(stored["copy_rate_interval"]),
            "most_copied": tuple(CopiedImage(**image) for image in stored["most_copied"]),
            "at_risk": tuple(_load(ImageAtRisk, image) for image in stored.get("at_risk", [])),
            "groups": {group.label: group for group in groups},
            "samples": tuple(
                Sample(*row) for row in zip(*(columns.get(name, []) for name in SAMPLE_COLUMNS), strict=True)
            ),
        }
        run = Run(stored.pop("title", None), stored.pop("date", None), stored.pop("data", {}))
        return cls(**stored, run=run)


def _load(record: type, fields: dict[str, Any]) -> Any:
    return record(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})


def _load_pair(fields: dict[str, Any]) -> Pair:
    """Version 1 verified no pair, so each of its copies is a likely one."""
    fields.setdefault("kind", "likely" if fields["by"] else None)
    return Pair(**fields)
