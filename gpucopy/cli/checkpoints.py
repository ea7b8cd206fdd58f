"""The command `checkpoints`."""

from gpucopy.checkpoints.options import ModelOptions
from gpucopy.cli.common import Options, from_options, release_check, say, writable
from gpucopy.errors import InputError, import_named
from gpucopy.settings import Settings


def checkpoints(options: Options) -> int:
    from gpucopy.checkpoints.finding import find_checkpoints
    from gpucopy.checkpoints.prompts import Prompts
    from gpucopy.checkpoints.sweep import Sweep, check_only_private_reports
    from gpucopy.checkpoints.table import find_landmarks
    from gpucopy.monitor.core import Monitor

    out = writable(options["out"])
    model_options, settings = from_options(ModelOptions, options), from_options(Settings, options)
    if settings.private:
        check_only_private_reports(out)
    if model_options.model:
        import_named(model_options.model, "model")  # so that a wrong path is an error before any long work
    found = find_checkpoints(options["run"], model_options, out)
    for_pipelines = any(each.kind == "diffusers" for each in found)
    prompts = Prompts(model_options, options["train"], settings.seed, for_pipelines)
    monitor = Monitor(options["train"], options["heldout"], options["backbone"], settings)
    rows = Sweep(monitor, model_options, prompts, out).run(found, say)

    if last_clean := find_landmarks(rows).last_before_copying:
        say(f"The last checkpoint before the first copy is {last_clean['checkpoint']}.")
    say(f"Open {out / 'index.html'} to see the curves.")
    if failed := [row for row in rows if row["error"]]:
        first = f"{failed[0]['checkpoint']}: {failed[0]['error']}"
        raise InputError(f"{len(failed)} of {len(rows)} checkpoints could not be evaluated. The first is {first}")
    doubtful = [row for row in rows if row["problems"]]
    if doubtful and options["fail_above"] is not None:
        raise InputError(f"--fail-above cannot judge {doubtful[0]['checkpoint']}: {doubtful[0]['problems']}")
    return release_check(max(row["copy_rate"] for row in rows), options["fail_above"])
