"""Evaluates checkpoints one by one, and keeps the table and the page up to date."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from gpucopy import __version__, distributed
from gpucopy.checkpoints import table
from gpucopy.checkpoints.finding import Checkpoint, stamp
from gpucopy.checkpoints.loading import load_model
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.checkpoints.pipelines import PipelineLoader, base_of
from gpucopy.checkpoints.prompts import Prompts
from gpucopy.errors import GpucopyError, InputError, brief
from gpucopy.evaluation.reference import Reference
from gpucopy.monitor.core import Monitor
from gpucopy.monitor.sampling import Sampler
from gpucopy.report.result import Report
from gpucopy.report.summary import percent
from gpucopy.storage import text_digest, to_json, write_files

PIPELINE_BATCH = 64
PAGE_SECONDS = 30  # drawing the curves takes a moment, so the page is renewed no more often than this
PRIVATE_ERROR = "the reason was printed, and is left out of a private table"
RECORD_FILE = "audit.json"  # written last, beside each report


class SharedWorkError(GpucopyError):
    """One rank failed in the middle of shared work, so the job cannot go on to the next checkpoint."""


class Record(NamedTuple):
    """What a report does not say itself."""

    inputs: str  # a digest of all that the report depends on
    weights: str
    notes: list[str]


class Sweep:
    """Inside `distributed.together()`, every rank makes the same calls, and rank 0 writes the files."""

    def __init__(self, monitor: Monitor, options: ModelOptions, prompts: Prompts, out: Path) -> None:
        self._monitor, self._options, self._prompts, self._out = monitor, options, prompts, out
        self._reference = monitor.prepare()  # a mistake in the real data must not wait for the sampling
        self._pipelines = PipelineLoader(options, self._reference.device)
        batch_size = options.sample_batch_size or (None if options.model else PIPELINE_BATCH)
        self._sampler = Sampler(monitor, batch_size, strict=True, progress=monitor.settings.progress)
        shared_inputs = [__version__, _digest(self._reference), monitor.settings, options, distributed.size()]
        self._shared_inputs = text_digest(f"{shared_inputs}{prompts.stamp()}")
        self._told_remarks: set[str] = set()  # each is printed once for the whole run

    def run(self, checkpoints: list[Checkpoint], tell: Callable[[str], None]) -> list[table.Row]:
        rows: list[table.Row] = []
        page_time = time.monotonic()
        try:
            for checkpoint in checkpoints:
                rows.append(self._row(checkpoint, tell))
                is_due = time.monotonic() - page_time > PAGE_SECONDS
                self._write(rows, with_page=is_due)
                page_time = time.monotonic() if is_due else page_time
        finally:
            self._write(rows, with_page=True)
        return rows

    def _write(self, rows: list[table.Row], with_page: bool) -> None:
        if rows and distributed.rank() == 0:
            table.write_table(rows, self._out)
            if with_page:
                table.write_page(rows, self._out)

    def _row(self, checkpoint: Checkpoint, tell: Callable[[str], None]) -> table.Row:
        row, folder = table.empty_row(checkpoint), self._out / _folder_name(checkpoint)
        try:
            report, record = self._audit(checkpoint, folder)
        except SharedWorkError:
            raise
        except Exception as error:  # the user's own model code runs here; one failure must not lose the rest
            reason = str(error) if isinstance(error, GpucopyError) else brief(error)
            tell(f"{checkpoint.name}: failed: {reason}")
            # The reason may quote a caption or an image's name.
            return row | {"error": PRIVATE_ERROR if self._monitor.settings.private else reason}

        samples = report.counts["generated"]
        copies = f"{len(report.copies):,} of {samples:,} samples are copies ({percent(report.copy_rate)})"
        tell(f"{checkpoint.name} ({record.weights}): {report.verdict}; {copies}")
        remarks = [f"  Problem: {problem}" for problem in report.problems]
        remarks += [f"  Note: {note}" for note in (*record.notes, *report.notes)]
        for remark in remarks:
            if remark not in self._told_remarks:
                self._told_remarks.add(remark)
                tell(remark)
        row |= table.report_columns(report, record.notes)
        return row | {"weights": record.weights, "report": f"{folder.name}/report.html"}

    def _audit(self, checkpoint: Checkpoint, folder: Path) -> tuple[Report, Record]:
        """From `folder` if an earlier sweep had the same inputs; else evaluated, and saved there."""
        with distributed.failing_together():
            inputs = self._inputs(checkpoint)
            earlier = _read_record(folder)
        if all(distributed.gather_objects(earlier is not None and earlier.inputs == inputs)):
            assert earlier
            return Report.load(folder), earlier

        report, weights, notes = self._evaluate(checkpoint)
        record = Record(inputs, weights, notes)
        is_writer = distributed.rank() == 0  # asked here, since every process is rank 0 inside `failing_together`
        with distributed.failing_together():
            if is_writer:
                (folder / RECORD_FILE).unlink(missing_ok=True)
                report.save(folder)
                write_files(folder, {RECORD_FILE: to_json(record._asdict())})
        return report, record

    def _inputs(self, checkpoint: Checkpoint) -> str:
        locations = [checkpoint.location]
        if checkpoint.kind == "diffusers":
            locations.append(base_of(checkpoint.location, self._options))
        return text_digest("\n".join([self._shared_inputs, *map(stamp, locations)]))

    def _evaluate(self, checkpoint: Checkpoint) -> tuple[Report, str, list[str]]:
        """The report, which weights it is of, and notes on the sampling."""
        if checkpoint.kind == "samples":
            if self._options.prompts or self._options.classes:
                raise InputError("its samples are drawn already, so --prompts and --classes do not apply")
            with _stopping_all_ranks_on_error():
                return self._reference.evaluate(checkpoint.location), "saved samples", []
        with distributed.failing_together():
            model, weights = load_model(checkpoint, self._options, self._reference.device, self._pipelines)
            plan = self._prompts.plan(model, self._reference.device)
        batches = self._sampler.draw(model, plan.sample, self._options.num_samples, plan.groups)
        notes = [plan.note] if plan.note else []
        del model, plan  # frees the GPU's memory for the search
        with _stopping_all_ranks_on_error():
            return self._monitor.evaluate(batches, f"{checkpoint.name} ({weights})"), weights, notes


def check_only_private_reports(out: Path) -> None:
    """A private sweep's folder will be passed on whole, so it must hold no earlier report that shows images."""
    for path in out.glob("*/report.json"):
        if not Report.load(path).is_private:
            raise InputError(f"{path.parent} holds a report that is not private. Give --private a new --out.")


@contextmanager
def _stopping_all_ranks_on_error() -> Iterator[None]:
    """Surrounds collectives. After an error in one rank, the others may be waiting in one, and cannot be told."""
    try:
        yield
    except RuntimeError as error:  # such as one GPU running out of memory in a shared search
        if distributed.size() > 1:
            raise SharedWorkError(
                f"rank {distributed.rank()} failed in work that all ranks share, so the job must stop: {brief(error)}"
            ) from error
        raise


def _read_record(folder: Path) -> Record | None:
    if not all((folder / name).exists() for name in (RECORD_FILE, "report.json", "report.html")):
        return None
    return Record(**json.loads((folder / RECORD_FILE).read_bytes()))


def _folder_name(checkpoint: Checkpoint) -> str:
    """The digest keeps apart names that differ only in the characters that are replaced."""
    safe_name = re.sub(r"[^\w=.-]", "_", checkpoint.name, flags=re.ASCII)
    return f"{safe_name[-100:]}-{text_digest(checkpoint.name)[:6]}"


def _digest(reference: Reference) -> str:
    """Of the real images' features and names."""
    digest = hashlib.sha256()
    for images in filter(None, (reference.train, reference.heldout)):
        for rows in images.table("features").blocks():
            digest.update(rows.cpu().numpy().tobytes())
        names = "\n".join(map(images.name, range(len(images))))
        digest.update(text_digest(names).encode())
    return digest.hexdigest()
