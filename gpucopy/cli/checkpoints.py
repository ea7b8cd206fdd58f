"""The command `checkpoints`."""

from gpucopy.checkpoints.options import ModelOptions
from gpucopy.cli.common import Options, release_check, say, take, writable
from gpucopy.errors import InputError, import_named
from gpucopy.settings import Settings


def checkpoints(options: Options) -> int:
    from gpucopy.checkpoints.finding import find_checkpoints
    from gpucopy.checkpoints.prompts import Prompts
    from gpucopy.checkpoints.sweep import Sweep
    from gpucopy.checkpoints.table import find_landmarks
    from gpucopy.monitor.core import Monitor

    out, model, settings = writable(options["out"]), take(ModelOptions, options), take(Settings, options)
    if model.model:
        import_named(model.model, "model")
    found = find_checkpoints(options["run"], model, out)
    prompts = Prompts(model, options["train"], settings.seed, any(each.kind == "diffusers" for each in found))
    monitor = Monitor(options["train"], options["heldout"], options["backbone"], settings)
    rows = Sweep(monitor, model, prompts, out).run(found, say)

    if last_clean := find_landmarks(rows).last_before_copying:
        say(f"The last checkpoint before the first copy is {last_clean['checkpoint']}.")
    say(f"Open {out / 'index.html'} to see the curves.")
    if failed := [row for row in rows if row["error"]]:
        first = f"{failed[0]['checkpoint']}: {failed[0]['error']}"
        raise InputError(f"{len(failed)} of {len(rows)} checkpoints could not be evaluated. The first is {first}")
    doubtful = [row for row in rows if row["problems"]]
    if doubtful and options["fail_above"] is not None:
        raise InputError(f"--fail-above means nothing for {doubtful[0]['checkpoint']}: {doubtful[0]['problems']}")
    return release_check(max(row["copy_rate"] for row in rows), options["fail_above"])
