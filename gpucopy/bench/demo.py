"""The demo's three sets: tiles of real photographs, with copies planted among the samples."""

from typing import Any

import numpy as np

from gpucopy.bench.planting import distort
from gpucopy.bench.tiles import photo_tiles

SIDE = 96
DESCRIPTION = (
    "A pretend generator made 50 samples. Seven are training images that are noisy, mirrored, compressed, cropped or "
    "turned, and three reuse part of one."
)


def demo_sets() -> dict[str, Any]:
    """uint8 (n, 96, 96, 3), by role."""
    generated, heldout, train = np.split(photo_tiles(SIDE), [50, 90])
    rng = np.random.default_rng(0)
    generated[:7] = distort(train[:7], "noise 8, mirrored, jpeg 60, crop 80, turned 5, grey, blur 0.8", rng)
    reused = train[[7, 8, 10]]  # tile 9 shows only straight lines, which cannot prove a partial copy
    generated[7:10, :, : SIDE // 2] = reused[:, :, : SIDE // 2]
    return {"generated": rng.permutation(generated), "train": train, "heldout": heldout}
