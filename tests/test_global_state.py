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
from gpucopy.hardware import tiling
from gpucopy.kernels import cuda
from gpucopy.resize import _weights, resize
from gpucopy.search import filters, pair_distances
from gpucopy.search.libraries import CdistFilter
from gpucopy.search.records import Queries, Shard
from gpucopy.stats import kmeans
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
    monkeypatch.setattr(cuda, "runs_on", lambda device: False)
    network = gpucopy.Embedder(weights=dinov2[1], device="cpu", precision="float16").network
    del network.blocks[2:]
    gpu = torch.device("cuda", 0)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            images = torch.empty(4, 3, 32, 32, dtype=torch.uint8, device=gpu)
            points = torch.empty(64, 8, device=gpu)
            rows = torch.empty(5, dtype=torch.int64, device=gpu)
            for module in network.modules():
                module._buffers |= {name: torch.empty_like(x, device=gpu) for name, x in module._buffers.items()}
            results = [network(resize(images, 224, 224)), pair_distances(points, points, rows, rows)]
            results.append(kmeans.assign(points, points[:3]))

            shard = Shard(points, points.norm(dim=1), points[0], needs_centring=True, suits_float32=True)
            queries = Queries(points, points[:, 0].double(), 2).select(rows)
            for kind in filters.Float32Filter, filters.Float64Filter, CdistFilter:
                bound, tiles = kind(shard, tiling(gpu)).score(queries.points, 2)
                _, tile = next(tiles)
                results.append(bound.limits(bound.radii(tile.lowest(2).amax(1))))
            assert {result.device for result in results} == {gpu}
    finally:
        _weights.cache_clear()
