import dataclasses
import sys

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import gpucopy
from gpucopy import hardware
from gpucopy.errors import InputError, MissingExtraError
from gpucopy.search import Index, screens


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


@pytest.fixture(params=["auto", "cdist", "faiss"])
def backend(request, device):
    if request.param == "faiss" and not pytest.importorskip("faiss").get_num_gpus() and device.type == "cuda":
        pytest.skip("needs faiss-gpu")
    return request.param


def assert_exact(queries, database, k, backend, device):
    distances, indices = gpucopy.knn(queries, database, k, backend, device=device)
    true_distances, true_indices = brute_force(queries, database, k)
    np.testing.assert_array_equal(indices, true_indices)
    np.testing.assert_allclose(distances, true_distances, rtol=2e-7, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_awkward_data_matches_float64(kind, backend, device):
    assert_exact(*awkward(kind, 301, 4099, 67), 3, backend, device)


@pytest.mark.parametrize(
    ("count", "width", "dimensions", "k"),
    [(1, 1, 1, 1), (300, 1001, 1, 5), (300, 3001, 3, 40), (7, 33, 5, 33), (257, 1031, 3072, 1), (259, 12007, 40, 10)],
)
@pytest.mark.parametrize("kind", ["plain", "grid"])
def test_sizes_that_fit_no_tile(kind, count, width, dimensions, k, backend, device):
    assert_exact(*awkward(kind, count, width, dimensions), k, backend, device)


@pytest.fixture
def small_tiles(monkeypatch):
    small = dataclasses.replace(hardware._CPU, shard_rows=2500, scores=2**18, values=2**12)
    monkeypatch.setattr(hardware, "_CPU", small)
    monkeypatch.setattr(hardware, "_CUDA", small)


@pytest.mark.parametrize("kind", ["plain", "duplicates", "outliers"])
def test_many_shards_and_blocks(kind, small_tiles, backend, device):
    queries, database = awkward(kind, 400, 7001, 48)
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


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "huge"])
def test_margin_brackets_every_pair(kind, device):
    """The proof itself: a row is listed at its own distance, and is never certified inside a smaller ball."""
    queries, database = (torch.from_numpy(part).to(device) for part in awkward(kind, 300, 2048, 96))
    exact = torch.from_numpy(cdist(queries.cpu().double(), database.cpu().double())).to(device)
    radii = exact.sort(1).values[:, 5]
    for kind in screens.choose_screens("auto", device, 300, database.shape, None):
        tile, margin = kind(database, database[7]).scan(queries, 1)
        rows, columns, scores, _ = tile.below(margin.limits(radii), budget=10**6)
        listed = torch.zeros_like(exact, dtype=torch.bool)
        listed[rows, columns] = True
        assert listed[exact <= radii[:, None]].all()
        certain = scores <= margin.limits(radii, side=-1)[rows]
        assert (exact[rows, columns] <= radii[rows])[certain].all()


def test_ordinary_data_needs_no_finer_screen(device, monkeypatch):
    queries, database = awkward("plain", 500, 20000, 64)
    first = screens.choose_screens("auto", device, 500, torch.Size(database.shape), 5)[0]
    used, scan = [], screens.Screen.scan
    monkeypatch.setattr(screens.Screen, "scan", lambda self, *rest: used.append(type(self)) or scan(self, *rest))
    gpucopy.knn(queries, database, 5, device=device)
    assert set(used) == {first}


@pytest.mark.parametrize("kind", ["plain", "grid", "outliers", "dominant"])
@pytest.mark.parametrize("rank", [2, 1500])
def test_ball_tests_match_float64(kind, rank, small_tiles, device):
    centres, database = awkward(kind, 300, 4000, 40)
    distances = cdist(centres.astype(np.float64), database.astype(np.float64))
    radii = np.sort(distances, 1)[:, rank] * (1 if kind == "grid" else 1 + 1e-12)
    seen = np.zeros(distances.shape, int)
    Index(torch.from_numpy(database).to(device)).visit_balls(
        torch.from_numpy(centres), torch.from_numpy(radii), lambda i, j: np.add.at(seen, (i.cpu(), j.cpu()), 1)
    )
    np.testing.assert_array_equal(seen, distances <= radii[:, None])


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


def test_missing_faiss_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[faiss-cpu\]"'):
        gpucopy.knn(np.zeros((1, 2)), np.ones((4, 2)), 1, "faiss", device="cpu")


def test_no_queries_give_no_rows():
    assert gpucopy.knn(np.zeros((0, 2)), np.ones((4, 2)), 3).indices.shape == (0, 3)
