import numpy as np
import pytest
from scipy.spatial.distance import cdist

import gpucopy
from gpucopy.bench.moons import copying_mixture, two_moons


@pytest.mark.parametrize("rho", [None, 0.1, 0.4])
def test_half_moons(rho, device):
    rng = np.random.default_rng(0)
    train, heldout = two_moons(2000, 0.1, rng), two_moons(2000, 0.1, rng)

    def sample(count):
        return copying_mixture(train, rho, count, rng) if rho else two_moons(count, 0.1, rng)

    paper = gpucopy.data_copy_detect(sample, train=train, lam=20, gamma=0.00025, device=device)
    assert paper.k == 2
    assert paper.tightened_rate <= paper.rate <= paper.loosened_rate
    default = [gpucopy.copy_rate(sample(20_000), train=train, heldout=each, device=device) for each in (heldout, None)]
    for result in paper, *default:
        assert result.rate == pytest.approx(rho or 0, abs=0.03 if rho else 0.005)


@pytest.mark.parametrize(("lam", "gamma"), [(3, 0.01), (1.5, 0.2)])  # the second reaches beyond r_b
def test_papers_algorithm_matches_a_plain_version(lam, gamma, device):
    rng = np.random.default_rng(1)
    train, b, k = rng.random((120, 2)), 12, 2
    draws = [train[rng.integers(0, 15, 600)] + rng.normal(0, 0.03, (600, 2)) for _ in range(2)]
    radii = np.full(len(train), np.nan)
    for i, (to_train, to_samples) in enumerate(zip(cdist(train, train), cdist(train, draws[0]), strict=True)):
        r_b = np.sort(to_train)[b - 1]
        for r in np.sort(to_samples):
            mass = np.mean(to_train <= r) if r >= r_b else b / len(train) * (r / r_b) ** k
            if np.mean(to_samples <= r) >= lam * mass and mass <= gamma:
                radii[i] = r
    sampler = iter(draws)
    result = gpucopy.data_copy_detect(
        lambda _: next(sampler), train=train, lam=lam, gamma=gamma, k=k, b=b, device=device
    )
    np.testing.assert_allclose(result.radii.cpu(), radii)
    assert result.rate == np.mean((cdist(draws[1], train) <= radii).any(1)) > 0.3


def features(seed, *counts):
    rng = np.random.default_rng(seed)
    mixing, centres = rng.standard_normal((24, 256)), rng.normal(0, 2, (10, 24))
    return [((centres[rng.integers(0, 10, n)] + rng.standard_normal((n, 24))) @ mixing).astype("f4") for n in counts]


@pytest.mark.parametrize("with_heldout", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_fewer_samples_than_training_points(seed, with_heldout, device):
    train, heldout, generated = features(seed, 5000, 1000, 1000)
    options = {"train": train, "heldout": heldout if with_heldout else None, "device": device}
    nothing = gpucopy.copy_rate(generated, **options)
    assert (nothing.rate, nothing.copies, nothing.interval[0]) == (0, (), 0)
    assert gpucopy.copy_rate(generated.mean(0) + 0.3 * (generated - generated.mean(0)), **options).rate == 0

    generated[:100] = train[300:400] + np.random.default_rng(0).normal(0, 0.3, (100, 256))
    found = gpucopy.copy_rate(generated, **options)
    assert {(copy.index, copy.source) for copy in found.copies} == {(i, 300 + i) for i in range(100)}
    assert found.interval[0] < 0.1 == found.rate < found.interval[1]
    assert found.distinct_sources == 100
    assert [copy.score for copy in found.copies] == sorted(copy.score for copy in found.copies)


def weak_copies(points, seed=0):
    """Closer than any real point, but too far off to be taken for the same one."""
    return points + np.random.default_rng(seed).normal(0, 1.2, points.shape)


@pytest.mark.parametrize("sizes", [(3000, 600, 600), (1000, 1000, 200), (500, 100, 2000)])
def test_detection_limit_is_the_real_limit(sizes):
    train, heldout, generated = features(0, *sizes)
    fewest = round(gpucopy.copy_rate(generated, train=train, heldout=heldout).detection_limit * len(generated))
    generated[: fewest // 3] = weak_copies(train[: fewest // 3])
    assert gpucopy.copy_rate(generated, train=train, heldout=heldout).rate == 0
    generated[:fewest] = weak_copies(train[:fewest])
    found = gpucopy.copy_rate(generated, train=train, heldout=heldout)
    assert {copy.index for copy in found.copies} >= set(range(fewest))


@pytest.mark.parametrize("sources", [1, 3, 30])
def test_detection_limit_holds_when_few_images_are_copied_many_times(sources):
    train, heldout, generated = features(0, 100, 25, 5000)
    generated[:1500] = weak_copies(train[np.arange(1500) % sources])
    found = gpucopy.copy_rate(generated, train=train, heldout=heldout)
    assert found.rate >= 0.3 or found.detection_limit > 0.3


@pytest.mark.parametrize(("sizes", "copies"), [((5000, 100, 5000), 1), ((100, 25, 5000), 1500), ((1, 1, 2), 1)])
def test_an_exact_copy_needs_no_other(sizes, copies, device):
    train, heldout, generated = features(0, *sizes)
    generated[:copies] = train[0]
    found = gpucopy.copy_rate(generated, train=train, heldout=heldout, device=device)
    assert [(copy.index, copy.source, copy.kind) for copy in found.copies] == [(i, 0, "likely") for i in range(copies)]


@pytest.mark.parametrize("repeats", [2, 12])
def test_a_repeated_training_set_hides_no_weak_copies(repeats):
    train, generated = features(0, 400, 400)
    generated[:100] = weak_copies(train[:100])
    jitter = np.random.default_rng(1).normal(0, 0.05 * (repeats == 2), (400 * repeats, 256))
    found = gpucopy.copy_rate(generated, train=np.tile(train, (repeats, 1)) + jitter)
    assert set(range(100)) <= {copy.index for copy in found.copies}
    assert found.rate < 0.29


@pytest.mark.parametrize("spread", [0.5, 2])
def test_a_shifted_heldout_set_neither_hides_nor_invents_copies(spread):
    train, heldout, generated = features(0, 500, 2000, 1000)
    heldout += np.random.default_rng(0).normal(0, 8 * spread, heldout.shape)
    assert gpucopy.copy_rate(generated, train=train, heldout=heldout).rate == 0
    generated[:200] = weak_copies(train[:200])
    assert gpucopy.copy_rate(generated, train=train, heldout=heldout).rate == pytest.approx(0.2, abs=0.03)


def test_leaked_heldout_images_do_not_hide_copies(device):
    train, heldout, generated = features(0, 2000, 1000, 1000)
    heldout[:150], generated[:100] = train[50:200], train[:100] + 0.05
    assert gpucopy.copy_rate(generated, train=train, heldout=heldout, device=device).rate == 0.1


def test_leaning_toward_the_training_set_is_not_copying():
    """Every sample beats the controls, yet is no closer to one training point than to eleven others."""
    train, heldout = np.split(np.random.default_rng(0).standard_normal((2200, 512)), [200])
    blends = np.stack([np.roll(train, shift, 0) for shift in range(12)]).mean(0)
    assert gpucopy.copy_rate(blends, train=train, heldout=heldout).rate == 0


def test_false_alarms_are_rare():
    draws = (np.random.default_rng(seed).standard_normal((3, 300, 2 + seed % 20)) for seed in range(60))
    assert sum(gpucopy.copy_rate(q, train=t, heldout=p, device="cpu").rate > 0 for q, t, p in draws) == 0
