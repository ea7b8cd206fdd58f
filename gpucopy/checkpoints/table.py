"""The result of a sweep: a row for each checkpoint, as JSON, as CSV, and as a page with curves."""

from pathlib import Path
from typing import Any, NamedTuple

from gpucopy.checkpoints.finding import Checkpoint
from gpucopy.report import page
from gpucopy.report.result import Report
from gpucopy.storage import to_csv, to_json, write_files

FORMAT, VERSION = "gpucopy-checkpoints", 1
COLUMNS = [
    *("checkpoint", "step", "verdict", "copy_rate", "detection_limit", "ct", "modified_ct", "frechet_distance"),
    *("report", "error", "notes", "weights", "copy_rate_low", "copy_rate_high", "verified_copies", "problems"),
]
CURVES = {"copy_rate": "copy rate, with its 95% interval", "ct": "C_T", "frechet_distance": "Fréchet distance"}

Row = dict[str, Any]


class Landmarks(NamedTuple):
    """The rows at which a run starts to copy."""

    first_copy: Row | None
    first_verified_copy: Row | None
    last_before_copying: Row | None  # of those that were evaluated without a problem


def empty_row(checkpoint: Checkpoint) -> Row:
    return dict.fromkeys(COLUMNS) | {"checkpoint": checkpoint.name, "step": checkpoint.step}


def report_columns(report: Report, further_notes: list[str]) -> Row:
    low, high = report.copy_rate_interval
    return report.metrics() | {
        "verdict": report.verdict,
        "detection_limit": report.detection_limit,
        "copy_rate_low": low,
        "copy_rate_high": high,
        "verified_copies": sum(copy.kind != "likely" for copy in report.copies),
        "notes": " ".join([*further_notes, *report.notes]) or None,
        "problems": " ".join(report.problems) or None,
    }


def find_landmarks(rows: list[Row]) -> Landmarks:
    first_copy = next((row for row in rows if row["copy_rate"]), None)
    first_verified_copy = next((row for row in rows if row["verified_copies"]), None)
    earlier = rows[: rows.index(first_copy)] if first_copy else []
    trustworthy = [row for row in earlier if not row["error"] and not row["problems"]]
    return Landmarks(first_copy, first_verified_copy, trustworthy[-1] if trustworthy else None)


def write_table(rows: list[Row], out: Path) -> None:
    marks = find_landmarks(rows)
    first_copy, first_verified_copy, last_before_copying = (row and row["checkpoint"] for row in marks)
    table = {
        "format": FORMAT,
        "version": VERSION,
        "copying_starts": first_copy,
        "first_verified_copy": first_verified_copy,
        "last_before_copying": last_before_copying,
        "checkpoints": rows,
    }
    columns = list(dict.fromkeys(name for row in rows for name in row))
    write_files(out, {"checkpoints.json": to_json(table), "checkpoints.csv": to_csv(columns, rows)})


def write_page(rows: list[Row], out: Path) -> None:
    marks = find_landmarks(rows)
    drawn = [name for name in CURVES if any(row[name] is not None for row in rows)]
    plots = {CURVES[name]: _plot(name, rows, marks) for name in drawn}
    write_files(out, {"index.html": page.render("checkpoints.html", rows=rows, plots=plots, **marks._asdict())})


def _plot(name: str, rows: list[Row], marks: Landmarks) -> str:
    has_steps = all(row["step"] is not None for row in rows)
    places = [row["step"] for row in rows] if has_steps else list(range(1, len(rows) + 1))
    shown = [(place, row) for place, row in zip(places, rows, strict=True) if row[name] is not None]
    x = [place for place, _ in shown]
    with page.plotting() as figure:
        axes = figure.subplots()
        axes.plot(x, [row[name] for _, row in shown], "o-", markersize=4)
        axes.set(xlabel="step" if has_steps else "checkpoint, in the table's order", ylabel=CURVES[name])
        axes.locator_params("x", integer=True, nbins=6)
        if name == "copy_rate":
            low, high = ([row[end] for _, row in shown] for end in ("copy_rate_low", "copy_rate_high"))
            axes.vlines(x, low, high, linewidth=5, alpha=0.3, gid="intervals")
            axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")

        lines = {"first verified copy": (marks.first_verified_copy, "--")}
        if marks.first_copy is not marks.first_verified_copy:
            lines["first likely copy"] = marks.first_copy, ":"
        for label, (row, style) in lines.items():
            if row:
                axes.axvline(places[rows.index(row)], color="grey", linestyle=style, label=label)
                axes.legend()
        return page.plot_uri(figure)
