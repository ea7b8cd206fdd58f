"""Evaluates checkpoints one by one, and keeps the table and the page up to date."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpucopy import __version__, distributed
from gpucopy.checkpoints.finding import Checkpoint
from gpucopy.checkpoints.loading import load_model, sample_pipeline
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.errors import GpucopyError, brief
from gpucopy.evaluation.reference import Reference
from gpucopy.evaluation.sampling import Sampler, resolve_sample
from gpucopy.report import page, summary
from gpucopy.report.result import Report
from gpucopy.sources.decode import Reading
from gpucopy.storage import text_digest, to_csv, to_json, write_files

FORMAT, VERSION = "gpucopy-checkpoints", 1
FIGURES = ["verdict", "copy_rate", "detection_limit", "ct", "modified_ct"]
COLUMNS = ["checkpoint", "step", *FIGURES, "frechet_distance", "report", "error", "notes"]
PIPELINE_BATCH = 64
STAMP_FILE = "inputs.sha256"

Row = dict[str, Any]


class LostStepError(GpucopyError):
    """One rank failed in the middle of shared work, so the job cannot go on to the next checkpoint."""


def run_sweep(
    checkpoints: list[Checkpoint], reference: Reference, options: ModelOptions, out: Path, tell: Callable[[str], None]
) -> list[Row]:
    rows: list[Row] = []
    recipe, told = _recipe(reference, options), set[str]()
    reference.prepare()  # a mistake in the real data must not wait for the sampling
    for checkpoint in checkpoints:
        row = dict.fromkeys(COLUMNS) | {"checkpoint": checkpoint.name, "step": checkpoint.step}
        folder, is_done = out / _folder_name(checkpoint), False
        try:
            stamp = text_digest(recipe + checkpoint.stamp())
            is_done = _is_done(folder, stamp)
            report = Report.load(folder) if is_done else _evaluate(checkpoint, reference, options, folder, stamp)
        except LostStepError:
            raise
        except Exception as error:  # the user's own model code runs here; one failure must not lose the rest
            row["error"] = brief(error)
            tell(f"{checkpoint.name}: failed: {row['error']}")
        else:
            row |= {name: getattr(report, name) for name in FIGURES}
            row |= {
                **(report.quality or {}),
                "report": f"{folder.name}/report.html",
                "notes": " ".join(report.notes) or None,
            }
            tell(f"{checkpoint.name}: {report.verdict}, copy rate {summary.figures(report)[0][1]}")
            for note in report.notes:
                if note not in told:
                    tell(f"  Note: {note}")
            told.update(report.notes)
        rows.append(row)
        if distributed.rank() == 0 and (not is_done or checkpoint is checkpoints[-1]):
            _write_summary(rows, out)
    return rows


def _folder_name(checkpoint: Checkpoint) -> str:
    """The digest keeps apart names that differ only in the characters replaced."""
    return re.sub(r"[^\w=.-]", "_", checkpoint.name, flags=re.ASCII)[-100:] + "-" + text_digest(checkpoint.name)[:6]


def _recipe(reference: Reference, options: ModelOptions) -> str:
    """Everything but the checkpoint that a report depends on."""
    real = hashlib.sha256()
    for images in filter(None, (reference.train, reference.heldout)):
        for rows in images.features.split(4096):
            real.update(rows.cpu().numpy().data)
        real.update(text_digest("\n".join(map(images.name, range(len(images))))).encode())
    return f"{__version__}:{real.hexdigest()}:{reference.settings}:{options}:{distributed.size()}"


def _is_done(folder: Path, stamp: str) -> bool:
    done = folder / STAMP_FILE
    return all(
        distributed.gather_objects(done.exists() and done.read_text() == stamp and (folder / "report.html").exists())
    )


def _evaluate(checkpoint: Checkpoint, reference: Reference, options: ModelOptions, folder: Path, stamp: str) -> Report:
    samples = _samples(checkpoint, reference, options)
    try:
        report = reference.evaluate(samples)
    except RuntimeError as error:  # such as one GPU running out of memory in a shared search
        if distributed.size() > 1:
            raise LostStepError(f"rank {distributed.rank()} has lost step with the others: {brief(error)}") from error
        raise
    writes = distributed.rank() == 0
    with distributed.failing_together():
        if writes:
            (folder / STAMP_FILE).unlink(missing_ok=True)
            report.save(folder)
            write_files(folder, {STAMP_FILE: stamp})
    return report


def _samples(checkpoint: Checkpoint, reference: Reference, options: ModelOptions) -> Any:
    if checkpoint.kind == "samples":
        return checkpoint.location
    with distributed.failing_together():
        model, is_pipeline = load_model(checkpoint, options, reference.device), checkpoint.kind != "weights"
    sample = sample_pipeline if is_pipeline and options.sample == "sample" else resolve_sample(options.sample, model)
    reading = Reading("generated", reference.settings.range_of("generated"))
    batch_size = options.sample_batch_size or (PIPELINE_BATCH if is_pipeline else None)
    sampler = Sampler(functools.partial(sample, **options.sample_args), reading, reference.settings.seed, batch_size)
    return sampler.embed(model, options.num_samples, reference, strict=True)


def _write_summary(rows: list[Row], out: Path) -> None:
    onset = next((row for row in rows if row["copy_rate"]), None)
    table = {"format": FORMAT, "version": VERSION, "copying_starts": onset and onset["checkpoint"], "checkpoints": rows}
    columns = list(dict.fromkeys(name for row in rows for name in row))
    html = page.render("checkpoints.html", rows=rows, onset=onset, plots=_plots(rows, onset))
    write_files(out, {"checkpoints.json": to_json(table), "checkpoints.csv": to_csv(columns, rows), "index.html": html})


def _plots(rows: list[Row], onset: Row | None) -> dict[str, str]:
    numbered = all(row["step"] is not None for row in rows)
    places = [row["step"] if numbered else number for number, row in enumerate(rows, 1)]
    plots = {}
    for name, label in {"copy_rate": "copy rate", "ct": "C_T", "frechet_distance": "Fréchet distance"}.items():
        points = [(place, row[name]) for place, row in zip(places, rows, strict=True) if row[name] is not None]
        if points:
            with page.plotting() as figure:
                axes = figure.subplots()
                axes.plot(*zip(*points, strict=True), "o-", markersize=4)
                axes.set(xlabel="step" if numbered else "checkpoint", ylabel=label)
                if onset:
                    axes.axvline(places[rows.index(onset)], color="grey", linestyle="--", label="copying starts")
                    axes.legend()
                plots[label] = page.plot_uri(figure)
    return plots
