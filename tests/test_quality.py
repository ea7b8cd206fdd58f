import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import polynomial_kernel
from sklearn.neighbors import NearestNeighbors
from torch_fidelity import metric_fid, metric_kid, metric_prc

import gpucopy
from gpucopy.search import Index
from gpucopy.stats import baselines


def sets(count=700, other=900, dimensions=40):
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(dimensions, dimensions, generator=generator) * torch.arange(1, dimensions + 1)[:, None] ** -1.0
    generated, real = (torch.randn(n, dimensions, generator=generator) @ mixing for n in (count, other))
    return 1.1 * generated + 0.2, real


def test_frechet_distance_matches_torch_fidelity(device):
    generated, real = sets(dimensions=200)
    moments = [metric_fid.fid_features_to_statistics(each) for each in (generated, real)]
    (expected,) = metric_fid.fid_statistics_to_metric(*moments, verbose=False).values()
    assert gpucopy.frechet_distance(generated, real=real, device=device) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("offset", [0, 1000])
def test_float32_products_do_not_move_the_frechet_distance(offset, device):
    """Layer normalisation leaves DINOv2's features with a singular covariance."""
    generated, real = (torch.nn.functional.layer_norm(each, [100]) + offset for each in sets(5000, 5000, 100))
    expected = gpucopy.frechet_distance(generated.double(), real=real.double(), device=device)
    assert gpucopy.frechet_distance(generated, real=real, device=device) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("counts", [(20, 30), (20, 500), (500, 20)])
def test_frechet_distance_with_fewer_samples_than_dimensions(counts, device):
    generated, real = (each.double() for each in sets(*counts, dimensions=100))
    x, y = ((each - each.mean(0)) / (len(each) - 1) ** 0.5 for each in (generated, real))
    shift = (generated.mean(0) - real.mean(0)).square().sum()
    expected = shift + x.square().sum() + y.square().sum() - 2 * torch.linalg.svdvals(x @ y.T).sum()
    assert gpucopy.frechet_distance(generated, real=real, device=device) == pytest.approx(float(expected), rel=1e-6)
    assert 0 <= gpucopy.frechet_distance(real, real=real, device=device) < 1e-5


def test_precision_and_recall_match_torch_fidelity_and_prdc(device):
    import prdc

    generated, real = sets(1300, 1500)
    result = gpucopy.precision_recall(generated, real=real, k=3, device=device)
    assert vars(result) == pytest.approx(prdc.compute_prdc(real.double().numpy(), generated.double().numpy(), 3))
    theirs = metric_prc.calculate_precision_recall_full(generated.double(), real.double(), 3)
    assert (result.precision, result.recall) == pytest.approx(theirs)


def test_kernel_distance(device):
    generated, real = sets(600, 600)
    kernels = [
        polynomial_kernel(*(each.double() for each in pair))
        for pair in ([generated] * 2, (generated, real), [real] * 2)
    ]
    whole = gpucopy.kernel_distance(generated, real=real, device=device)
    assert whole.mean == pytest.approx(metric_kid.mmd2(*kernels), rel=1e-4)
    ours = gpucopy.kernel_distance(generated, real=real, subset_size=200, device=device)
    mean, std = metric_kid.kid_features_to_metric(generated, real, kid_subset_size=200, verbose=False).values()
    assert ours.mean == pytest.approx(mean, abs=4 * std * (2 / 100) ** 0.5)
    assert ours.std == pytest.approx(std, rel=0.4)


def test_two_sample_accuracy_matches_scikit_learn(device):
    generated, train = sets(300, 300)
    others = NearestNeighbors(n_neighbors=1).fit(torch.cat([generated, train])).kneighbors()[1][:, 0]
    expected = np.mean(others[:300] < 300), np.mean(others[300:] >= 300)
    assert baselines.two_sample_accuracy(generated.to(device), train.to(device), 0) == expected
    assert baselines.two_sample_accuracy(train.to(device), train.to(device), 0) == (0, 0)


def test_nearest_neighbour_rules_match_plain_versions(device):
    generated, train = sets(200, 300)
    generated[:50] = train[:50] + 0.01
    distances, spacing = cdist(generated, train), np.sort(cdist(train, train), 1)[:, 1]
    index, two = Index(train.to(device)), np.sort(distances, 1)[:, :2]
    assert baselines.nearest_ratio_share(generated, index) == pytest.approx(np.mean(two[:, 0] < two[:, 1] / 3))
    authentic = baselines.authentic_percent(generated, index, torch.tensor(spacing, device=device))
    assert authentic == pytest.approx(100 * np.mean(two[:, 0] > spacing[distances.argmin(1)]))


def test_histogram_tests_see_a_dropped_mode(device):
    real = (sets(2, 800, 2)[1] * 0.01 + 10 * (torch.arange(800) % 2)[:, None]).to(device)
    assert (baselines.binning(real, real, 2, 0), baselines.binning(real[::2], real, 2, 0)) == (0, 1)
    precision, recall = baselines.precision_recall_curve(real[::2], real, 2, 0)
    assert (float(precision.max()), float(recall.max())) == pytest.approx((1, 0.5))
    assert baselines.best_f_score(precision, recall, 1) == pytest.approx(2 / 3, abs=0.01)


def test_relative_mmd_is_standard_normal_and_signed():
    rng = np.random.default_rng(0)
    scores = []
    for _ in range(100):  # both equally far from the training set, where the leading term rules
        q, t, p = torch.from_numpy(rng.standard_normal((3, 200, 2)) + np.array([[[1, 0]], [[0, 0]], [[0, 1]]]))
        scores.append(baselines.relative_mmd_z(q, t, p, 0))
    assert abs(np.mean(scores)) < 0.3
    assert np.std(scores) == pytest.approx(1, abs=0.2)
    assert baselines.relative_mmd_z(t + 0.01, t, p, 0) < -3
