"""The caller's torch settings neither change a result nor are changed."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.data import DataLoader, TensorDataset

import gpucopy
from gpucopy.backbones.dinov2 import DinoV2
from gpucopy.resize import _weights, resize
from gpucopy.search import screens
from gpucopy.search.job import Job, Shard
from gpucopy.search.libraries import CdistScreen
from gpucopy.search.measure import pair_distances
from gpucopy.stats import kmeans, pixels
from tests.images import scenes

TRAIN, HELDOUT, GENERATED = torch.from_numpy(scenes(900)).split(300)
GENERATED[:60] = TRAIN[:60]
torch.manual_seed(0)
NETWORK = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.Flatten(), nn.Linear(256, 80))


def run(device):
    train = DataLoader(TensorDataset(TRAIN), 64, shuffle=True)
    return gpucopy.evaluate(
        GENERATED, train=train, heldout=HELDOUT, backbone=NETWORK, device=device, quality=True
    ).to_dict()


def precisions():
    backends = torch.backends
    return [
        each.fp32_precision for each in (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    ]


def test_results_ignore_the_callers_settings(device):
    expected, before = run(device), precisions()
    try:
        torch.backends.fp32_precision = "tf32"
        torch.set_default_dtype(torch.float64)
        chosen = precisions()
        with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
            assert run(device) == expected
            assert torch.is_autocast_enabled(device.type)
        assert precisions() == chosen
    finally:
        torch.backends.fp32_precision = before[0]
        torch.set_default_dtype(torch.float32)
    assert precisions() == before


def test_older_precision_switch_and_deterministic_mode(device):
    program = f"""
import os; os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch
from tests.test_global_state import run
expected = run("{device}")
torch.set_float32_matmul_precision("medium")
torch.use_deterministic_algorithms(True)
found = run("{device}")
assert found["copies"] == expected["copies"] and found["ct"] == expected["ct"]
assert torch.get_float32_matmul_precision() == "medium" and torch.backends.cuda.matmul.allow_tf32
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_random_state_is_untouched(device):
    def state():
        gpu = torch.cuda.get_rng_state().tolist() if device.type == "cuda" else None
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), gpu

    before = state()
    run(device)
    assert state() == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU tests cover this")
def test_no_step_mixes_devices(dinov2, monkeypatch):
    """Fake CUDA tensors raise where a host tensor meets them. They cannot reach steps that branch on values."""
    for module in ("backbones.dinov2", "search.measure"):
        monkeypatch.setattr(f"gpucopy.{module}.runs_triton", lambda device: False)
    weights = dinov2[0].state_dict()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            gpu = torch.device("cuda", 0)
            images, points = torch.empty(4, 3, 32, 32, dtype=torch.uint8, device=gpu), torch.empty(64, 8, device=gpu)
            rows, network = torch.empty(5, dtype=torch.int64, device=gpu), DinoV2(weights, 2, torch.float16)
            for module in network.modules():
                module._buffers |= {name: torch.empty_like(x, device=gpu) for name, x in module._buffers.items()}
            results = [network(resize(images, 224, 224)), pair_distances(points, points, rows, rows)]
            results += [pixels.layout(images), pixels.spectrum(images), kmeans.assign(points, points[:3])]
            results += [
                pixels.mismatch(images, pixels._centre_window(images)[:, None]),
                kmeans._plus_plus(points, 3, 0),
            ]
            shard = Shard(points, points.norm(dim=1), points[0], is_offset=True, suits_float32=True)
            job = Job(points, points[:, 0].double(), 2).part(rows)
            for kind in screens.Float32Screen, screens.Float64Screen, CdistScreen:
                margin, tiles = kind(shard, job).scan(job.queries, 2)
                results.append(margin.limits(margin.radii(next(tiles)[1].lowest(2).amax(1))))
            assert {result.device for result in results} == {gpu}
    finally:
        _weights.cache_clear()
        pixels._blur.cache_clear()
