"""The commands `evaluate` and `demo`."""

from typing import Any

import gpucopy
from gpucopy import distributed
from gpucopy.cli.common import Options, release_check, say, take, writable
from gpucopy.settings import Settings


def _evaluate(generated: Any, train: Any, heldout: Any, options: Options) -> gpucopy.Report:
    out, settings = writable(options["out"]), vars(take(Settings, options))
    report = gpucopy.evaluate(generated, train=train, heldout=heldout, backbone=options["backbone"], **settings)
    try:
        say(report)
    finally:  # a closed pipe, as after `| head`, must not lose the report
        if distributed.rank() == 0:
            report.save(out)
    say(f"Open {out / 'report.html'} to see the closest pairs.")
    return report


def evaluate(options: Options) -> int:
    report = _evaluate(options["generated"], options["train"], options["heldout"], options)
    return release_check(report.copy_rate, report.detection_limit, options["fail_above"])


def demo(options: Options) -> int:
    import numpy as np

    from gpucopy.bench.planting import plant
    from gpucopy.bench.tiles import photo_tiles

    generated, heldout, train = np.split(photo_tiles(56)[:500], [125, 250])
    rng = np.random.default_rng(0)
    planted = plant(generated, train, 0.2, "noise 8, mirrored, jpeg 60, blur 0.8", rng)
    say("A pretend generator made 125 samples. 20% are training images: noisy, mirrored, compressed or blurred.")
    _evaluate(planted.images, train, heldout, options)
    return 0
