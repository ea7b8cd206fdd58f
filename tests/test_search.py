import dataclasses
import sys
import types

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import gpucopy
from gpucopy import hardware
from gpucopy.errors import InputError, MissingExtraError
from gpucopy.kernels import cuda, x86
from gpucopy.search import Index, backends, filters
from gpucopy.search.distances import plain_pair_distances
from gpucopy.search.float16 import Float16Filter
from gpucopy.search.records import Queries, Shard
from gpucopy.search.sweep import Sweep
from gpucopy.search.tiles import DenseTile, GroupTile


def brute_force(queries, database, k):
    distances = cdist(queries.astype(np.float64), database.astype(np.float64))
    indices = distances.argsort(1, kind="stable")[:, :k]
    return np.take_along_axis(distances, indices, 1), indices


def awkward(kind, count, width, dimensions, seed=0):
    rng = np.random.default_rng(seed)
    points = rng.standard_normal((count + width, dimensions))
    if kind == "offset":
        points += 1e4
    elif kind == "duplicates":
        points = points[rng.integers(0, width // 20, len(points))]
    elif kind == "dominant":
        points[:, 0] *= 1e4
    elif kind == "outliers":
        points[rng.random(len(points)) < 0.01] *= 1e6
    elif kind == "heavy tails":
        points = rng.standard_cauchy(points.shape)
    elif kind == "grid":
        points = rng.integers(0, 2, points.shape)
    elif kind == "tight clusters":
        points = points[rng.integers(0, 30, len(points))] + 1e-4 * rng.standard_normal(points.shape)
    elif kind == "constant":
        points[:] = 3
    points = (points * {"huge": 1e25, "large": 1e10, "small": 1e-13, "tiny": 1e-25}.get(kind, 1)).astype(np.float32)
    return points[:count], points[count:]


KINDS = ["plain", "offset", "duplicates", "dominant", "outliers", "heavy tails", "grid", "tight clusters"]
KINDS += ["constant", "huge", "large", "small", "tiny"]


@pytest.fixture
def plain_torch(monkeypatch):
    """As on hardware for which there are no kernels."""
    monkeypatch.setattr(x86.family, "is_on", False)
    monkeypatch.setattr(cuda.family, "is_on", False)


@pytest.fixture(params=["auto", "plain_torch", "cdist", "faiss"])
def backend(request, device):
    if request.param == "faiss" and not pytest.importorskip("faiss").get_num_gpus() and device.type == "cuda":
        pytest.skip("needs faiss-gpu")
    if request.param == "plain_torch":
        request.getfixturevalue(request.param)
        return "auto"
    return request.param


def assert_exact(queries, database, k, backend, device):
    distances, indices = gpucopy.knn(queries, database, k, backend, device=device)
    true_distances, true_indices = brute_force(queries, database, k)
    np.testing.assert_array_equal(indices, true_indices)
    np.testing.assert_allclose(distances, true_distances, rtol=2e-7, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [2, 301])
def test_awkward_data_matches_float64(kind, count, backend, device):
    assert_exact(*awkward(kind, count, 4099, 67), 3, backend, device)


@pytest.mark.parametrize(
    ("count", "width", "dimensions", "k"),
    [(1, 1, 1, 1), (300, 1001, 1, 5), (300, 3001, 3, 40), (7, 33, 5, 33), (257, 1031, 3072, 1), (259, 12007, 40, 10)],
)
@pytest.mark.parametrize("kind", ["plain", "grid"])
def test_sizes_that_fit_no_tile(kind, count, width, dimensions, k, backend, device):
    assert_exact(*awkward(kind, count, width, dimensions), k, backend, device)


@pytest.fixture
def small_tiles(monkeypatch):
    small = dataclasses.replace(hardware._CPU, shard_rows=2500, tile_rows=700, scores=2**18, values=2**12)
    monkeypatch.setattr(hardware, "_CPU", small)
    monkeypatch.setattr(hardware, "_CUDA", small)


@pytest.mark.parametrize("kind", ["plain", "duplicates", "outliers"])
def test_many_shards_and_blocks(kind, small_tiles, backend, device):
    queries, database = awkward(kind, 400, 7001, 128)
    assert_exact(queries, database[database[:, 0].argsort()], 2, backend, device)


def test_database_streams_from_the_host(small_tiles, device):
    queries, database = awkward("plain", 300, 6000, 32)
    found = Index(torch.from_numpy(database), device=device).search(torch.from_numpy(queries), 2)
    np.testing.assert_array_equal(found.indices.cpu(), brute_force(queries, database, 2)[1])


def test_float64_keeps_what_float32_would_lose(backend, device):
    queries, database = (part.astype(np.float64) + 1e9 for part in awkward("plain", 300, 2000, 40))
    assert_exact(queries, database, 1, backend, device)


def test_exact_copy_is_at_distance_zero(backend, device):
    database = torch.randn(2000, 2048, generator=torch.Generator().manual_seed(0)).to(device) + 5
    distances, indices = gpucopy.knn(database[:300], database, 1, backend)
    assert distances.device == database.device
    assert distances.eq(0).all()
    assert indices[:, 0].tolist() == list(range(300))


@pytest.fixture
def plain_tensor_cores(monkeypatch):
    """The two Triton kernels in plain torch, quick enough for every kind of data. test_triton.py runs the real ones."""

    def round_to_half(points, scale):
        values = (points * scale).clamp(-65504, 65504).half()
        return values, (values.float() / scale).norm(dim=1), (values.float() / scale - points).norm(dim=1)

    def group_minima(queries, rows, squares, factor, size):
        scores = torch.nn.functional.pad(
            queries.float() @ rows.float().T * factor + squares, (0, -len(rows) % size), value=1e38
        )
        bits = (
            scores.view(len(queries), size, -1).view(torch.int32) & -size
            | torch.arange(size, dtype=torch.int32)[:, None]
        )
        return bits.view(torch.float32).topk(2, 1, largest=False).values.unbind(1)

    monkeypatch.setattr(cuda, "round_to_half", round_to_half)
    monkeypatch.setattr(cuda, "group_minima", group_minima)
    monkeypatch.setattr(cuda, "pair_distances", plain_pair_distances)
    monkeypatch.setattr(cuda, "runs_on", lambda device: True)


@pytest.fixture
def filters_used(monkeypatch):
    used, apply = [], Sweep._apply

    def record(sweep, chosen, *rest):
        used.append(type(chosen))
        return apply(sweep, chosen, *rest)

    monkeypatch.setattr(Sweep, "_apply", record)
    return used


@pytest.mark.parametrize("kind", KINDS)
def test_float16_filter_around_plain_kernels(kind, plain_tensor_cores, filters_used):
    assert_exact(*awkward(kind, 301, 4099, 67), 3, "auto", "cpu")
    assert filters_used[0] is Float16Filter or kind == "huge"


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "huge"])
@pytest.mark.parametrize("stand_in", [None, "plain_tensor_cores"])
def test_bounds_bracket_every_pair(kind, stand_in, device, request, monkeypatch):
    """The proof itself: a row is listed at its own distance, and is never certified inside a smaller ball."""
    if stand_in:
        request.getfixturevalue(stand_in)
    for tile in DenseTile, GroupTile:  # so that no query overflows
        monkeypatch.setattr(tile, "below", lambda self, limits, _, below=tile.below: below(self, limits, 10**6))
    device = torch.device("cpu") if stand_in else device
    queries, database = (torch.from_numpy(part).to(device) for part in awkward(kind, 260, 3000, 96))
    exact = torch.from_numpy(cdist(queries.cpu().double(), database.cpu().double())).to(device)
    asked = Queries(queries, exact.sort(1).values[:, 5], 0)
    for filter_class in [*backends.choose_filters("auto", database, 260, 0), filters.Float64Filter]:
        if not issubclass(filter_class, filters.TiledFilter):
            continue
        (balls, rows, scores, _), bound = filter_class(Shard.of(database), hardware.tiling(device)).propose(asked)
        listed = torch.zeros_like(exact, dtype=torch.bool)
        listed[balls, rows] = True
        assert listed[exact <= asked.radii[:, None]].all()
        certain = scores <= bound.limits(asked.radii, side=-1)[balls]
        assert (exact[balls, rows] <= asked.radii[balls])[certain].all()


@pytest.mark.parametrize("kind", ["plain", "offset"])
def test_ordinary_data_needs_no_more_precise_filter(kind, device, filters_used):
    queries, database = awkward(kind, 500, 20000, 64)
    gpucopy.knn(queries, database, 5, device=device)
    assert filters_used == backends.choose_filters("auto", torch.from_numpy(database).to(device), 500, 5)[:1]


@pytest.mark.parametrize("seed", range(16))
def test_random_jobs_match_float64(seed, monkeypatch, device):
    rng = np.random.default_rng(seed)
    sizes = {"shard_rows": int(rng.integers(3000, 9000)), "tile_rows": int(rng.integers(300, 3000)), "scores": 2**18}
    for name in "_CPU", "_CUDA":
        monkeypatch.setattr(hardware, name, dataclasses.replace(hardware._CPU, **sizes))
    count, dimensions, k = (int(rng.choice(each)) for each in ([3, 40, 300], [2, 9, 90, 130], [1, 2, 7, 60]))
    queries, database = awkward(rng.choice(KINDS), count, int(rng.integers(2000, 9000)), dimensions, seed)
    assert_exact(queries, database[database[:, 0].argsort()] if seed % 2 else database, k, "auto", device)


@pytest.mark.parametrize("kind", ["plain", "grid", "outliers", "dominant"])
@pytest.mark.parametrize("rank", [2, 1500])
def test_ball_tests_match_float64(kind, rank, small_tiles, backend, device):
    centres, database = awkward(kind, 300, 4000, 40)
    distances = cdist(centres.astype(np.float64), database.astype(np.float64))
    radii = np.sort(distances, 1)[:, rank] * (1 if kind == "grid" else 1 + 1e-12)
    seen = np.zeros(distances.shape, int)
    Index(torch.from_numpy(database).to(device), backend).visit_balls(
        torch.from_numpy(centres), torch.from_numpy(radii), lambda i, j: np.add.at(seen, (i.cpu(), j.cpu()), 1)
    )
    np.testing.assert_array_equal(seen, distances <= radii[:, None])


@pytest.mark.parametrize("clusters", [30, 100, 300])
def test_queries_that_overflow_only_over_several_tiles(clusters, device):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((clusters, 64))[rng.integers(0, clusters, 40_256)] + rng.normal(0, 1e-2, (40_256, 64))
    assert_exact(*np.split(points.astype(np.float32), [256]), 1, "auto", device)


@pytest.mark.parametrize("members", [30, 100, 300])
def test_balls_that_overflow_only_over_several_tiles(members, device):
    centres, database = awkward("plain", 256, 40_000, 64)
    radii = np.sort(cdist(centres, database), 1)[:, members - 1 : members + 1].mean(1)
    radii[0] *= -1
    balls = []
    Index(torch.from_numpy(database).to(device)).visit_balls(
        torch.from_numpy(centres), torch.from_numpy(radii), lambda found, _: balls.append(found)
    )
    assert torch.cat(balls).bincount().tolist() == [0] + [members] * 255


def test_many_dimensions_with_a_small_offset_need_no_float64(plain_torch, filters_used):
    queries, database = torch.rand(1040, 4096, generator=torch.Generator().manual_seed(0)).add(0.3).split([40, 1000])
    gpucopy.knn(queries, database, 5, device="cpu")
    assert filters_used == [filters.Float32Filter]


def test_search_others_leaves_each_row_out(device):
    database = torch.tensor([[0.0], [0.0], [0.0], [5.0]], device=device)
    assert Index(database).search_others(None, 1).indices[:, 0].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": np.array([[0, np.nan]])}, "queries has NaN or infinite values.*row 0"),
        ({"database": np.array([[0, 1], [np.inf, 0]])}, "database has NaN or infinite values.*row 1"),
        ({"queries": np.zeros((2, 3))}, "queries has 3, database has 2"),
        ({"queries": np.zeros(2)}, r"shape \(n, d\)"),
        ({"k": 5}, "from 1 to the database's 4 rows"),
        ({"k": 0}, "from 1 to"),
        ({"backend": "fais"}, "auto, cdist, faiss"),
        ({"device": "cuda:99"}, "torch sees"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        gpucopy.knn(**{"queries": np.zeros((1, 2)), "database": np.ones((4, 2)), "k": 1} | change)


@pytest.mark.parametrize("remains", [None, types.ModuleType("faiss")], ids=["missing", "half uninstalled"])
def test_a_broken_faiss_names_the_repair(remains, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", remains)
    with pytest.raises(MissingExtraError, match=r'uninstall -y faiss-cpu faiss-gpu && pip install "\.\[faiss-cpu\]"'):
        gpucopy.knn(np.zeros((1, 2)), np.ones((4, 2)), 1, "faiss", device="cpu")


def test_no_queries_give_no_rows():
    assert gpucopy.knn(np.zeros((0, 2)), np.ones((4, 2)), 3).indices.shape == (0, 3)
