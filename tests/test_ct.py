import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

import gpucopy
from gpucopy.errors import InputError
from gpucopy.stats import ct, kmeans, moments
from gpucopy.stats.kmeans import assign, cell_sums, fit_centres
from gpucopy.stats.moments import Projection, column_sums, scatter_matrix
from gpucopy.stats.ranks import rank_test


def scipy_z(first, second):
    result = stats.mannwhitneyu(first, second, use_continuity=False, method="asymptotic", alternative="less")
    return stats.norm.ppf(result.pvalue), result.statistic / (len(first) * len(second))


def blobs(rng, *counts, dimensions=12):
    centres = np.random.default_rng(0).normal(0, 1.5, (4, dimensions))
    return [centres[rng.integers(0, 4, count)] + rng.standard_normal((count, dimensions)) for count in counts]


@pytest.mark.parametrize("levels", [2, 7, 10**6])
def test_rank_test_matches_scipy_with_ties(levels, device):
    first, second = (np.random.default_rng(seed).integers(0, levels, 90 + seed).astype(float) for seed in (0, 40))
    result = rank_test(torch.tensor(first, device=device), torch.tensor(second, device=device))
    assert (result.z, result.probability) == pytest.approx(scipy_z(first, second))
    assert result.interval[0] < result.probability < result.interval[1]


def test_all_ties_show_nothing():
    assert rank_test(torch.zeros(30), torch.zeros(30)).z == 0


def nearest(points, among):
    return NearestNeighbors(n_neighbors=1, algorithm="kd_tree").fit(among).kneighbors(points)[0][:, 0]


@pytest.mark.parametrize("modified", [False, True])
def test_ct_matches_a_plain_version_given_the_cells(modified, device):
    train, heldout, generated = blobs(np.random.default_rng(1), 900, 500, 400)
    generated[:40] = train[:40] + 0.1 * generated[:40]
    result = gpucopy.ct_test(generated, train=train, heldout=heldout, cells=5, modified=modified, device=device)
    if modified:
        generated, train = train, generated
    cells = NearestNeighbors(n_neighbors=1).fit(result.centres.cpu())
    t, p, q = (cells.kneighbors(points)[1][:, 0] for points in (train, heldout, generated))
    z = [scipy_z(*(nearest(x, train[t == c]) for x in (generated[q == c], heldout[p == c])))[0] for c in range(5)]
    assert [cell.z_u for cell in result.cells] == pytest.approx(z)
    assert result.statistic == pytest.approx(np.average(z, weights=np.bincount(p)))
    assert (result.z_u, result.probability) == pytest.approx(
        scipy_z(nearest(generated, train), nearest(heldout, train))
    )
    table = [[np.sum(q == 0), np.sum(q != 0)], [np.sum(p == 0), np.sum(p != 0)]]
    assert result.cells[0].z_representation ** 2 == pytest.approx(stats.chi2_contingency(table, False).statistic)


def test_pvalue_is_calibrated():
    rng, small = np.random.default_rng(0), 0
    for _ in range(200):
        train, heldout, generated = blobs(rng, 200, 150, 150, dimensions=8)
        small += gpucopy.ct_test(generated, train=train, heldout=heldout, device="cpu").pvalue < 0.05
    assert 0.02 <= small / 200 <= 0.09


def test_signs_and_representation(device):
    train, heldout, fresh = blobs(np.random.default_rng(2), 600, 400, 400, dimensions=80)
    results = [
        gpucopy.ct_test(generated, train=train, heldout=heldout, cells=4, device=device)
        for generated in (train[:400] + 0.01, fresh * 1.3, fresh[np.linalg.norm(fresh - fresh[0], axis=1) < 17])
    ]
    assert results[0].statistic < -10
    assert results[1].statistic > 5
    assert (results[2].ndb_over, results[2].ndb_under) == (0.25, 0.75)
    assert [cell.left_out for cell in results[2].cells].count("20 or fewer generated samples") == 3


def test_cells_without_data_are_left_out(device):
    near, far = np.random.default_rng(0).standard_normal((2, 100, 3)) + np.array([0, 100])[:, None, None]
    result = gpucopy.ct_test(far + 0.1, train=np.concatenate([near, far]), heldout=near + 0.1, cells=2, device=device)
    assert np.isnan(result.statistic)
    assert {cell.left_out for cell in result.cells} == {"no held-out points", "20 or fewer generated samples"}
    constant = gpucopy.ct_test(np.ones((30, 3)), train=np.ones((30, 3)), heldout=np.ones((30, 3)), device=device)
    assert constant.statistic == 0


@pytest.mark.parametrize(
    ("count", "dimensions", "offset"), [(500, 150, 0), (500, 150, 1e4), (40, 300, 0), (900, 700, 0)]
)
def test_projection_matches_scikit_learn(count, dimensions, offset, device):
    rng = np.random.default_rng(0)
    points = (rng.standard_normal((count, dimensions)) / np.arange(1, dimensions + 1) ** 0.5 + offset).astype(
        np.float32
    )
    projected = Projection.fit(torch.from_numpy(points), 10, device)(torch.from_numpy(points)).cpu()
    expected = PCA(10, svd_solver="full").fit_transform(points.astype(float))
    np.testing.assert_allclose(torch.pdist(projected), torch.pdist(torch.from_numpy(expected)), atol=2e-3)


@pytest.mark.parametrize("cells", [3, 20])
def test_kmeans_is_as_good_as_scikit_learns(cells, device):
    (points,) = blobs(np.random.default_rng(3), 6000)
    on_device = torch.tensor(points, device=device)
    centres = fit_centres(on_device, cells, seed=0)
    cost = float((on_device - centres[assign(on_device, centres)]).square().sum())
    assert cost < 1.02 * KMeans(cells, n_init=10, random_state=0).fit(points).inertia_
    assert torch.equal(centres, fit_centres(on_device, cells, seed=0))


def test_sums_over_parts_add_up_to_the_whole(device):
    points = torch.tensor(blobs(np.random.default_rng(4), 500)[0], device=device).float()
    centres, parts = points[None, :3], points.split([120, 380])
    for total in (
        lambda rows: column_sums(rows, device),
        lambda rows: scatter_matrix(rows, points[0]),
        lambda rows: cell_sums([rows], centres).sums,
        lambda rows: cell_sums([rows], centres).counts,
    ):
        torch.testing.assert_close(sum(map(total, parts)), total(points), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("pca_dim", [6, None])
@pytest.mark.parametrize("modified", [False, True])
def test_streaming_in_chunks_changes_nothing(pca_dim, modified, device, monkeypatch):
    train, heldout, generated = blobs(np.random.default_rng(5), 900, 500, 400)
    untouched = train.copy(), generated.copy()

    def run():
        options = {"pca_dim": pca_dim, "modified": modified, "device": device}
        result = gpucopy.ct_test(generated, train=train, heldout=heldout, **options)
        return result.statistic, result.z_u

    expected = run()
    monkeypatch.setattr(ct, "QUERY_VALUES", 1000)
    monkeypatch.setattr(moments, "chunk_rows", lambda *_: 37)
    monkeypatch.setattr(moments, "fits_on", lambda *_: False)
    assert run() == pytest.approx(expected)
    assert np.array_equal(train, untouched[0]) and np.array_equal(generated, untouched[1])


def test_running_out_of_memory_shrinks_the_chunks(monkeypatch):
    train, heldout, generated = blobs(np.random.default_rng(6), 6000, 300, 300, dimensions=80)
    monkeypatch.setattr(kmeans, "MIN_SAMPLE", 1000)
    expected = gpucopy.ct_test(generated, train=train, heldout=heldout, device="cpu").statistic
    failures = []

    def short_of_memory(function):
        def limited(rows, *others):
            if rows.numel() > 200_000:
                failures.append(function)
                raise torch.OutOfMemoryError
            return function(rows, *others)

        return limited

    monkeypatch.setattr(moments, "inner_products", short_of_memory(moments.inner_products))
    monkeypatch.setattr(kmeans, "_scores", short_of_memory(kmeans._scores))
    result = gpucopy.ct_test(generated, train=train, heldout=heldout, device="cpu").statistic
    assert result == pytest.approx(expected, abs=0.01)
    assert len(set(failures)) == 2


def test_the_projected_training_set_is_allocated_once(monkeypatch):
    monkeypatch.setattr(ct, "QUERY_VALUES", 2**18)
    points = torch.randn(41_000, 80, generator=torch.Generator().manual_seed(0))
    points[::3] += 5
    points[1::3] -= 5
    train, heldout, generated = points.split([40_000, 500, 500])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        reference = ct.CTReference(train, heldout, 3, 64, 0, "auto", train.device)
        reference.partition  # noqa: B018
        reference.modified_test(generated)
    assert sum(event.self_cpu_memory_usage >= reference.train.nbytes for event in profile.events()) == 1


def test_too_few_samples():
    with pytest.raises(InputError, match="generated has too few samples: 5, where at least 21"):
        gpucopy.ct_test(np.zeros((5, 2)), train=np.zeros((50, 2)), heldout=np.zeros((50, 2)))


def test_the_number_of_threads_changes_nothing():
    """On white noise, the axes and cells magnify any change in rounding."""
    generated, train, heldout = np.random.default_rng(0).standard_normal((3, 4000, 384), np.float32)
    before, results = torch.get_num_threads(), []
    try:
        for count in 1, 2:
            torch.set_num_threads(count)
            results.append(gpucopy.ct_test(generated, train=train, heldout=heldout, device="cpu").statistic)
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1]
