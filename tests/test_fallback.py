"""When a kernel fails or memory runs out, the work goes on and gives the same answer."""

import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import gpucopy
from gpucopy import hardware
from gpucopy.features import map_rows
from gpucopy.kernels import cuda, x86
from gpucopy.kernels.fallback import KernelFamily
from gpucopy.memory import in_batches, is_out_of_memory, retry_smaller
from gpucopy.search import Index, filters
from gpucopy.search.libraries import FaissFilter
from gpucopy.search.records import Shard
from tests.images import scenes
from tests.test_embedder import nchw, normalised, relative_error
from tests.test_search import assert_exact, awkward, brute_force

CPU = torch.device("cpu")
needs_x86 = pytest.mark.skipif(not x86.is_supported(CPU), reason="needs x86 with AVX2")


def fail(*_, **__):
    raise RuntimeError("Python.h: No such file or directory")


@pytest.fixture
def fresh_families(monkeypatch):
    """So that a test can switch kernels off without doing so for the others."""
    with monkeypatch.context() as patch:
        patch.setattr(x86, "family", KernelFamily("x86"))
        patch.setattr(cuda, "family", KernelFamily("Triton"))
        yield


def assert_search_and_dinov2_work(dinov2, precision):
    for backend in "auto", "cdist":
        assert_exact(*awkward("plain", 20, 4000, 32), 2, backend, "cpu")
    embedder, images = gpucopy.Embedder(weights=dinov2[1], device="cpu", precision=precision), scenes(1, 224)
    assert relative_error(embedder(nchw(images)), dinov2[0](normalised(images))) < 1e-4
    assert embedder.precision == "float32"


@needs_x86
@pytest.mark.parametrize("fault", ["does not compile", "is wrong", "fails after its self-check"])
def test_torch_takes_over_from_x86(fault, dinov2, fresh_families, monkeypatch):
    from gpucopy.kernels.x86 import search

    if fault == "fails after its self-check":
        assert x86.can_search(CPU)
    monkeypatch.setattr(search, "scan", (lambda *_: True) if fault == "is wrong" else fail)
    with pytest.warns(UserWarning, match="x86 kernels do not work") as caught:
        assert_search_and_dinov2_work(dinov2, "int16")
    assert len(caught) == 1


@needs_x86
@pytest.mark.parametrize(
    ("preamble", "environment"),
    [("sys.modules['numba'] = None", {}), ("", {"NUMBA_DISABLE_JIT": "1"}), ("", {"NUMBA_CPU_NAME": "generic"})],
)
def test_torch_takes_over_where_numba_is_unusable(preamble, environment):
    program = f"""
import sys, gpucopy
{preamble}
for _ in range(2):
    assert gpucopy.knn([[0.0, 1.0]], [[4.0, 4.0], [0.0, 1.0]], 2, device="cpu").distances.tolist() == [[0, 5]]
"""
    result = subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(b"x86 kernels do not work") == 1


@pytest.mark.parametrize("first", ["search", "network"])
def test_torch_takes_over_from_triton(first, dinov2, fresh_families, monkeypatch):
    """The real kernels, which cannot launch on a CPU's tensors."""
    monkeypatch.setattr(cuda, "_is_supported", lambda device: True)
    with pytest.warns(UserWarning, match="Triton kernels do not work") as caught:
        if first == "network":
            gpucopy.Embedder(weights=dinov2[1], device="cpu", precision="float32")(nchw(scenes(1)))
        assert_search_and_dinov2_work(dinov2, "float32")
    assert len(caught) == 1


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "StandardGpuResources: alloc fail type TemporaryMemoryBuffer dev 0",
    ],
)
def test_running_out_of_memory_is_no_fault_of_a_kernel(message):
    family = KernelFamily("any")
    with pytest.raises(RuntimeError), family.guard():
        raise RuntimeError(message)
    assert family.is_on


def test_the_hosts_allocator_is_recognised():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(raised.value)


def test_batches_shrink_and_no_row_is_lost():
    def double(rows):
        if len(rows) > 3:
            raise torch.OutOfMemoryError
        return 2 * rows

    assert torch.equal(map_rows(double, torch.arange(41), 16), 2 * torch.arange(41))


def test_steps_are_repeated_with_smaller_tiles_which_then_grow_back():
    usual = hardware.tiling(CPU)

    def step():
        if hardware.tiling(CPU).values > usual.values // 8:
            raise torch.OutOfMemoryError
        return hardware.tiling(CPU).values

    assert retry_smaller(step) == usual.values // 8
    assert hardware.tiling(CPU) == usual


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ValueError])
def test_what_shrinking_cannot_mend_is_raised(error, monkeypatch):
    def always(*_):
        raise error

    monkeypatch.setattr(Shard, "of", always)
    points = torch.ones(9, 9)
    for attempt in lambda: list(in_batches(always, 9, 9)), lambda: gpucopy.knn(points, points, 1):
        with pytest.raises(error):
            attempt()


@pytest.mark.parametrize("kind", ["plain", "duplicates", "dominant"])
@pytest.mark.parametrize("seed", range(3))
def test_a_search_resumes_wherever_memory_runs_out(kind, seed, monkeypatch, device):
    """Every neighbour is still found, and every member of a ball is visited exactly once."""
    rng, failures, propose = np.random.default_rng(seed), [], filters.TiledFilter.propose

    def sometimes(*arguments):
        if len(failures) < 4 and rng.random() < 0.3:
            failures.append(True)
            raise torch.OutOfMemoryError
        return propose(*arguments)

    small = hardware.Tiling(2**16, shard_rows=1500, tile_rows=700, scores=2**16, values=2**12, batch=1, matched=1)
    monkeypatch.setattr("gpucopy.search.sweep.tiling", lambda device: small)
    monkeypatch.setattr(x86, "can_search", lambda device: False)
    monkeypatch.setattr(filters.TiledFilter, "propose", sometimes)
    queries, database = awkward(kind, 300, 2000, 20)
    assert_exact(queries, database, 3, "auto", device)
    assert failures

    failures.clear()
    distances = cdist(queries, database)
    radii = np.sort(distances, 1)[:, 5] * (1 + 1e-12)
    visits = np.zeros(distances.shape, int)
    Index(torch.from_numpy(database).to(device)).visit_balls(
        torch.from_numpy(queries), torch.from_numpy(radii), lambda i, j: np.add.at(visits, (i.cpu(), j.cpu()), 1)
    )
    np.testing.assert_array_equal(visits, distances <= radii[:, None])
    assert failures


def test_faiss_holds_nothing_between_searches(monkeypatch):
    pytest.importorskip("faiss")
    indexes, search = [], FaissFilter._search

    def record(self, *arguments):
        indexes.append(weakref.ref(self.index))
        return search(self, *arguments)

    monkeypatch.setattr(FaissFilter, "_search", record)
    index = Index(torch.eye(20), "faiss")
    index.search(torch.eye(20), 1)
    assert [alive() for alive in indexes] == [None]


def test_a_database_mapped_from_a_file_is_never_copied_whole(tmp_path, monkeypatch):
    """Far from the origin, so that the float32 filter must copy the rows that it works on."""
    queries, database = awkward("offset", 20, 8000, 32)
    np.save(tmp_path / "features.npy", database)
    mapped = torch.from_numpy(np.load(tmp_path / "features.npy", mmap_mode="c"))
    copies, sizes, centred = [], [], Shard.centred

    def record(*arguments):
        copy = centred(*arguments)
        copies.append(weakref.ref(copy))
        sizes.append(sum(len(alive()) for alive in copies if alive() is not None))
        return copy

    monkeypatch.setattr(x86, "can_search", lambda device: False)
    monkeypatch.setattr(Shard, "centred", record)
    with hardware.halved_tiling(8):  # shards of 1,000 rows
        found = Index(mapped).search(torch.from_numpy(queries), 2)
    np.testing.assert_array_equal(found.indices, brute_force(queries, database, 2)[1])
    assert 1000 <= max(sizes) <= 1000 + len(queries)
