"""The command `checkpoints`."""

import gpucopy
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.cli.common import Options, release_check, say, take, writable
from gpucopy.errors import InputError, import_named
from gpucopy.settings import Settings, check_whole
from gpucopy.stats.ct import MIN_SAMPLES


def checkpoints(options: Options) -> int:
    from gpucopy.checkpoints.finding import find_checkpoints
    from gpucopy.checkpoints.sweep import run_sweep

    out, model, settings = writable(options["out"]), take(ModelOptions, options), take(Settings, options)
    check_whole("num_samples", model.num_samples, MIN_SAMPLES)
    if model.model:
        import_named(model.model, "model")
    found = find_checkpoints(options["run"], model, out)
    roles = {role: options[role] for role in ("train", "heldout")}
    rows = run_sweep(found, gpucopy.Reference(**roles, backbone=options["backbone"], **vars(settings)), model, out, say)
    say(f"Open {out / 'index.html'} to see the curves.")
    if failed := [row["checkpoint"] for row in rows if row["error"]]:
        raise InputError(f"{len(failed)} of {len(rows)} checkpoints could not be evaluated, first {failed[0]}")
    rate, detection_limit = (max(row[name] for row in rows) for name in ("copy_rate", "detection_limit"))
    return release_check(rate, detection_limit, options["fail_above"])
