"""The commands `evaluate`, `demo` and `duplicates`."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

import gpucopy
from gpucopy import distributed
from gpucopy.cli.common import Options, from_options, release_check, say, writable
from gpucopy.errors import InputError
from gpucopy.report.duplicates import Duplicates
from gpucopy.report.result import Report
from gpucopy.report.summary import counted
from gpucopy.settings import Settings
from gpucopy.sources.export import Export

Result = TypeVar("Result", Report, Duplicates)


def evaluate(options: Options) -> int:
    out = writable(options["out"])
    real = {role: options[role] for role in ("train", "heldout")}
    export = _prepare_export(options, options["generated"], list(real.values()), "generated")
    generated = export.source if export else options["generated"]
    report = gpucopy.evaluate(generated, **real, groups=options["groups"], **_settings(options))
    _print_and_save(report, out, options)
    say(f"Open {out / 'report.html'} to see the pairs.")

    if report.problems and (export or options["fail_above"] is not None):
        refusal = "--write-clean wrote nothing" if export else "--fail-above cannot judge these samples"
        raise InputError(f"{refusal}, because the result cannot be trusted. {report.problems[0]}")
    if export:
        _write(export, [sample.index for sample in report.samples if not sample.is_copy])
    return release_check(report.copy_rate, options["fail_above"])


def demo(options: Options) -> int:
    from gpucopy.bench.demo import DESCRIPTION, demo_sets

    out = writable(options["out"])
    say(DESCRIPTION)
    _print_and_save(gpucopy.evaluate(**demo_sets(), **_settings(options)), out, options)
    say(f"Open {out / 'report.html'} to see the pairs.")
    return 0


def duplicates(options: Options) -> int:
    out = writable(options["out"])
    export = _prepare_export(options, options["images"], [options["heldout"]], "images")
    images = export.source if export else options["images"]
    found = gpucopy.find_duplicates(images, heldout=options["heldout"], **_settings(options))
    _print_and_save(found, out, options)
    say(f"Open {out / 'duplicates.html'} to see the clusters and the leaks.")
    if export:
        _write(export, list(found.kept))
    return 0


def _settings(options: Options) -> dict[str, Any]:
    return {"backbone": options["backbone"]} | vars(from_options(Settings, options))


def _print_and_save(result: Result, out: Path, options: Options) -> None:
    if not options["private"]:  # the command holds paths
        result = dataclasses.replace(result, page=dataclasses.replace(result.page, command=options["command_line"]))
    try:
        say(result)
    finally:  # a closed pipe, as after `| head`, must not lose the result
        if distributed.rank() == 0:
            result.save(out)


def _prepare_export(options: Options, images: Any, other_inputs: list[Any], role: str) -> Export | None:
    if options["write_clean"] is None:
        return None
    export = Export(images, options["write_clean"], [each for each in other_inputs if each is not None], role)
    if Path(options["out"]).expanduser().resolve().is_relative_to(export.destination.resolve()):
        raise InputError("--out lies inside --write-clean. Give --write-clean a place of its own.")
    return export


def _write(export: Export, positions: list[int]) -> None:
    if distributed.rank() == 0:
        export.write(positions)
    say(f"Wrote {counted(len(positions), 'image')} to {export.destination}.")
