"""What each checkpoint of a LoRA sweep costs beyond its sampling and embedding.

    python benchmarks/sweep.py

The pipeline has Stable Diffusion 1.5's layers, with random weights and fewer channels. What it takes to load an adapter
depends on the number of layers.
"""

import copy
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np

from gpucopy.checkpoints.sweep import Sweep
from gpucopy.cli import main
from gpucopy.monitor.sampling import Sampler

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import tiny_pipelines as tiny
from tests.images import scenes

CHECKPOINTS = 10


def write_run(folder: Path) -> None:
    base = tiny.stable_diffusion()
    base.unet = diffusers.UNet2DConditionModel(8, block_out_channels=(32, 64, 128, 128), cross_attention_dim=16)
    base.save_pretrained(folder / "base")
    adapter = tiny.add_lora(copy.deepcopy(base.unet))
    print(f"Each adapter has {len(adapter) // 2} layers.")
    for step in range(1, CHECKPOINTS + 1):
        base.save_lora_weights(folder / f"run/checkpoint-{step}", {key: step * value for key, value in adapter.items()})
    np.save(folder / "train.npy", scenes(100, 8))


def timed(owner: type, name: str, seconds: list[float]):
    """While the result is entered, each call of the method adds its duration to `seconds`."""
    method = getattr(owner, name)

    def wrapper(*arguments, **options):
        start = time.perf_counter()
        result = method(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result

    return mock.patch.object(owner, name, wrapper)


def measure(folder: Path) -> None:
    loads, rows, sampling, whole = [], [], [], []
    paths = [f"{folder}/run", f"--pipeline={folder}/base", f"--train={folder}/train.npy", f"--out={folder}/out"]
    options = ["--backbone=pixels", "--num-samples=32", "--sample-args={prompt: a cat, num_inference_steps: 1}"]
    with (
        timed(diffusers.DiffusionPipeline, "from_pretrained", loads),
        timed(Sweep, "run", whole),
        timed(Sweep, "_row", rows),
        timed(Sampler, "draw", sampling),
    ):
        assert main(["checkpoints", *paths, *options]) == 0
    added = [row - drawn for row, drawn in zip(rows, sampling, strict=True)]
    mean = (whole[0] - sum(sampling) - sum(loads)) / CHECKPOINTS
    print(f"The base was loaded {len(loads)} time(s), in {sum(loads):.2f} s.")
    print(f"Seconds added by each checkpoint: {' '.join(f'{seconds:.2f}' for seconds in added)}")
    print(f"Median {statistics.median(added):.2f} s. Mean {mean:.2f} s, with the first one's set-up and the page.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_run(Path(scratch))
        measure(Path(scratch))
