import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import polynomial_kernel
from sklearn.neighbors import NearestNeighbors
from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc

import gpucopy
from gpucopy.errors import InputError
from gpucopy.search import Index
from gpucopy.stats import baselines, fld
from gpucopy.stats.frechet import frechet_name, frechet_warning
from gpucopy.stats.quality import QualityReference, feature_likelihood_divergence, inception_score
from tests.plain_fld import plain_fld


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
    assert gpucopy.frechet_distance(generated, real=real, device=device) == pytest.approx(expected, rel=1e-5)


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


@pytest.mark.parametrize("seed", range(3))
def test_points_on_a_balls_boundary_count_as_in_each_oracle(seed, device):
    """Whole-numbered points have exact distances, with many ties and duplicates."""
    import prdc

    generated, real = np.random.default_rng(seed).integers(0, 6, (2, 300, 3)).astype(float)
    for samples in generated, real:
        result = gpucopy.precision_recall(samples, real=real, device=device)
        expected = prdc.compute_prdc(real, samples, 3)
        assert (result.density, result.coverage) == pytest.approx((expected["density"], expected["coverage"]))
        theirs = metric_prc.calculate_precision_recall_full(torch.tensor(samples), torch.tensor(real), 3)
        assert (result.precision, result.recall) == pytest.approx(theirs)


def test_a_set_has_density_one_against_itself(device):
    _, real = sets()
    assert gpucopy.precision_recall(real, real=real, device=device).density == 1


@pytest.mark.parametrize(("counts", "shift"), [((100, 100), 0.5), ((60, 110), 0.5), ((100, 100), 0)])
def test_kernel_distance_knows_its_spread_on_small_sets(counts, shift):
    rng = np.random.default_rng(0)
    results = []
    for _ in range(150):
        generated, real = (rng.standard_normal((count, 16)) for count in counts)
        results.append(gpucopy.kernel_distance(generated + shift, real=real, subsets=5))
    actual = np.std([result.mean for result in results])
    assert 0.85 * actual < np.mean([result.std for result in results]) < 1.6 * actual


@pytest.mark.parametrize("case", ["fresh", "shifted", "noisy copies", "exact copies"])
def test_fld_matches_a_plain_version(case, device, monkeypatch):
    monkeypatch.setattr(fld, "BATCH_SIZE", 250)
    train, heldout, generated = (sets(2, 1000, 24)[1] + 50).split([600, 200, 200])
    if case == "shifted":
        generated = generated + 0.5
    elif case != "fresh":
        generated[:60] = train[:60] + 0.01 * (case == "noisy copies") * (heldout[:60] - 50)
    result = feature_likelihood_divergence(generated, train=train, heldout=heldout, seed=3, device=device)
    expected = plain_fld(generated, train, heldout, seed=3, batch_size=250)
    assert (result.fld, result.gap) == pytest.approx(expected, rel=0.005, abs=0.01)


def test_fld_is_the_same_when_distances_are_not_kept(device, monkeypatch):
    train, heldout, generated = sets(2, 400, 8)[1].split([200, 100, 100])
    expected = feature_likelihood_divergence(generated, train=train, heldout=heldout, device=device)
    monkeypatch.setattr(fld, "MAX_KEPT_BYTES", 0)
    with torch.inference_mode():  # as in Lightning's validation loop
        assert feature_likelihood_divergence(generated, train=train, heldout=heldout, device=device) == expected


@pytest.mark.parametrize("samples", [1, 100])
def test_fld_of_nothing_but_copies_is_huge_and_finite(samples, device):
    train, heldout = sets(2, 300, 32)[1].split([200, 100])
    result = feature_likelihood_divergence(train[:samples], train=train, heldout=heldout, device=device)
    assert 1000 < result.fld < np.inf


def test_fld_leaves_out_features_that_never_vary(device):
    points = sets(2, 300, 8)[1]
    padded = torch.cat([points, torch.full((300, 2), 0.1)], 1)
    plain, with_constants = (
        feature_likelihood_divergence(each[:100], train=each[100:200], heldout=each[200:], device=device)
        for each in (points, padded)
    )
    assert vars(with_constants) == pytest.approx(vars(plain))
    with pytest.raises(InputError, match="all have the same features"):
        feature_likelihood_divergence(points, train=points, heldout=torch.ones(5, 8))


def test_flds_baseline_is_fitted_once(monkeypatch):
    train, heldout, generated = sets(2, 400, 8)[1].split([200, 100, 100])
    fits, fit = [], fld.FLDReference.fit
    monkeypatch.setattr(fld.FLDReference, "fit", lambda *arguments: fits.append(1) or fit(*arguments))
    reference = QualityReference(train, "auto", train.device, heldout)
    first, second = (reference.feature_likelihood_divergence(generated) for _ in range(2))
    assert first == second
    assert len(fits) == 3


@pytest.mark.parametrize("splits", [1, 10])
def test_inception_score_matches_torch_fidelity(splits, device):
    logits = 3 * torch.randn(507, 30, generator=torch.Generator().manual_seed(0))
    shuffled = logits[np.random.default_rng(4).permutation(507)]
    expected = metric_isc.isc_features_to_metric(shuffled, splits, shuffle=False).values()
    result = inception_score(logits, splits=splits, seed=4, device=device)
    assert (result.mean, result.std) == pytest.approx(tuple(expected))


def test_inception_score_of_samples_sorted_by_class():
    certain = 1e4 * torch.eye(5)[:4].repeat_interleave(1000, 0)  # the fifth class has a probability of exactly 0
    assert inception_score(certain).mean == pytest.approx(4, abs=0.05)


def test_figures_leave_out_what_lacks_data(device):
    train, heldout, generated = sets(2, 150, 8)[1].to(device).split(50)
    whole = QualityReference(train, "auto", device, heldout).figures(generated, logits=generated)
    names = "frechet_distance kernel_distance precision recall density coverage fld fld_gap inception_score"
    assert (list(whole.values), whole.left_out) == (names.split(), {})
    assert whole.values["frechet_distance"] == gpucopy.frechet_distance(generated, real=train)

    three = QualityReference(train, "auto", device).figures(generated[:3])
    assert list(three.values) == ["frechet_distance", "kernel_distance"]
    assert "held-out" in three.left_out["FLD"]
    single = QualityReference(train[:1], "auto", device, heldout[:1]).figures(generated[:1], logits=generated[:1])
    assert (single.values, len(single.left_out)) == ({}, 5)
    huge = QualityReference(train * 1e10, "auto", device).figures(generated * 1e10)
    assert "overflows" in huge.left_out["KID"]


def test_a_frechet_distance_is_named_and_flagged():
    assert (frechet_name("inception"), frechet_name("dinov2-small")) == ("FID", "Fréchet distance (dinov2-small)")
    assert frechet_warning(10_000, 50_000, 2048) is None
    assert "need about 10,000" in frechet_warning(5000, 50_000, 2048)
    assert "150 real images" in frechet_warning(5000, 150, 384)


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
