"""The real Triton kernels and their host code, without a GPU: run by Triton's interpreter, and compiled for two GPUs.

Triton chooses its interpreter when a kernel is defined, so the tests that need it run in a process of their own.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch.nn.functional import layer_norm

import gpucopy
from gpucopy.kernels import cuda
from gpucopy.search import Index
from gpucopy.search.float16 import Float16Filter
from tests.test_search import assert_exact, awkward

triton = pytest.importorskip("triton")

from gpucopy.kernels.cuda import norm, search  # noqa: E402

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
interpreted = pytest.mark.skipif(not IS_INTERPRETED, reason="run by test_under_the_interpreter")
compiled = pytest.mark.skipif(IS_INTERPRETED, reason="needs Triton's compiler")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def launched(monkeypatch):
    """Sends the CPU's tensors down the CUDA path, and collects the names of the kernels that ran."""
    names = set()

    def recording(name, function):
        return lambda *arguments: (names.add(name), function(*arguments))[1]

    monkeypatch.setattr(cuda, "_is_supported", lambda device: True)
    monkeypatch.setattr(Float16Filter, "suits", lambda *_: True)  # the interpreter is too slow for 1,024 rows
    for name in "add_and_norm", "round_to_half", "group_minima", "pair_distances":
        monkeypatch.setattr(cuda, name, recording(name, getattr(cuda, name)))
    return names


@compiled
def test_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "7 passed" in result.stdout


@interpreted
def test_a_search_matches_float64(launched):
    assert_exact(*awkward("offset", 9, 140, 70), 1, "auto", "cpu")
    assert launched == {"round_to_half", "group_minima", "pair_distances"}


@interpreted
def test_balls_match_float64(launched):
    centres, database = awkward("plain", 5, 130, 17)
    distances = cdist(centres, database)
    radii = np.sort(distances, 1)[:, 2] * (1 + 1e-12)
    visits = np.zeros(distances.shape, int)
    Index(torch.from_numpy(database)).visit_balls(
        torch.from_numpy(centres), torch.from_numpy(radii), lambda balls, rows: np.add.at(visits, (balls, rows), 1)
    )
    np.testing.assert_array_equal(visits, distances <= radii[:, None])
    assert "group_minima" in launched


@interpreted
def test_group_minima_over_more_than_one_band_of_queries():
    queries, rows, squares = normal(2200, 64).half(), normal(200, 64, seed=1).half(), normal(200, seed=2)
    lowest, second = search.group_minima(queries, rows, squares, -0.5, 128)
    scores = squares - 0.5 * queries.float() @ rows.float().T
    expected = scores.view(2200, 100, 2).topk(2, dim=1, largest=False).values  # row j is in group j % 2
    torch.testing.assert_close(torch.stack([lowest, second], 1), expected, rtol=1e-4, atol=1e-4)
    tagged_rows = (lowest.view(torch.int32) & 127).long() * 2 + torch.arange(2)
    torch.testing.assert_close(scores.gather(1, tagged_rows), lowest, rtol=1e-4, atol=1e-4)


@interpreted
def test_rounding_is_measured_even_where_float16_saturates():
    points = normal(3, 600) * torch.tensor([[1e-6], [1], [1e5]])
    values, norms, errors = search.round_to_half(points, 4.0)
    rounded = (4 * points).clamp(-65504, 65504).half()
    assert torch.equal(values, torch.nn.functional.pad(rounded, (0, 40)))
    torch.testing.assert_close(norms, (rounded.float() / 4).norm(dim=1), rtol=1e-5, atol=0)
    torch.testing.assert_close(errors, (rounded.float() / 4 - points).norm(dim=1), rtol=1e-5, atol=0)


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])  # the interpreter is silently wrong for bfloat16
def test_add_and_norm_matches_torch(dtype):
    stream, update = normal(3, 5, 384) + 7, normal(3, 5, 384, seed=1).to(dtype)
    total = stream + update
    torch.testing.assert_close(norm.add_and_norm(stream, update, 1e-6), layer_norm(total, (384,), eps=1e-6).to(dtype))
    assert torch.equal(stream, total)


@interpreted
def test_dinov2_matches_its_plain_form(dinov2, request):
    embedder = gpucopy.Embedder(weights=dinov2[1], device="cpu", precision="float32")
    del embedder.network.blocks[1:]
    image = (normal(1, 3, 224, 224) * 40 + 128).clamp(0, 255).byte()
    expected = embedder(image)
    launched = request.getfixturevalue("launched")
    torch.testing.assert_close(embedder(image), expected, rtol=1e-4, atol=1e-4)
    assert launched == {"add_and_norm"}


class Compiling:
    """Stands in for a kernel, and compiles it for the arguments and options that the host code launches it with."""

    def __init__(self, kernel, capability, results):
        self.kernel, self.capability, self.results = kernel, capability, results

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **named):
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        constants = {name: value for name, value in named.items() if name in self.kernel.arg_names}
        options = {name: value for name, value in named.items() if name not in constants}
        signature = dict(zip(self.kernel.arg_names, map(mangle_type, arguments), strict=False))
        signature |= dict.fromkeys(constants, "constexpr")
        aligned = [position for position, value in enumerate(arguments) if is_aligned(value)]
        attributes = {(position,): [["tt.divisibility", 16]] for position in aligned}
        source = triton.compiler.ASTSource(self.kernel, signature, constants, attributes)
        self.results.append(triton.compile(source, GPUTarget("cuda", self.capability, 32), options))


def is_aligned(argument):
    return isinstance(argument, torch.Tensor) or (isinstance(argument, int) and argument % 16 == 0)


@compiled
@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma")])
def test_the_kernels_compile_for_a100_and_h100(capability, instruction, monkeypatch):
    results = []
    for module in norm, search:
        for name, value in list(vars(module).items()):
            if isinstance(value, triton.JITFunction):
                monkeypatch.setattr(module, name, Compiling(value, capability, results))
    points, pairs = normal(300, 384), torch.arange(5)
    search.group_minima(points.half(), points.half(), points[:, 0], -2.0, 128)
    search.round_to_half(points, 1.0)
    search.pair_distances(points, points.double(), pairs, pairs)
    norm.add_and_norm(points, points.half(), 1e-6)
    norm.add_and_norm(points, points.bfloat16(), 1e-6)
    assert [len(result.asm["cubin"]) > 0 for result in results] == [True] * 5
    assert instruction in results[0].asm["ptx"]  # the product runs on tensor cores
    assert results[0].metadata.shared <= 99 * 1024  # the least that a block gets from sm_80 on
