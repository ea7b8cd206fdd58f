import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import gpucopy
from gpucopy.bench.moons import copying_mixture, two_moons
from gpucopy.stats.matching import Matches
from gpucopy.stats.threshold import decide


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


@pytest.mark.parametrize("sizes", [(3000, 600, 600), (1000, 1000, 200), (500, 100, 2000)])
def test_detection_limit_is_the_real_limit(sizes):
    train, heldout, generated = features(0, *sizes)
    fewest = round(gpucopy.copy_rate(generated, train=train, heldout=heldout).detection_limit * len(generated))
    for count, expected in (fewest // 2, 0), (fewest, fewest):
        generated[:count] = train[:count]
        assert len(gpucopy.copy_rate(generated, train=train, heldout=heldout).copies) == expected


def test_leaked_heldout_images_do_not_hide_copies(device):
    train, heldout, generated = features(0, 2000, 1000, 1000)
    heldout[:150], generated[:100] = train[50:200], train[:100] + 0.05
    assert gpucopy.copy_rate(generated, train=train, heldout=heldout, device=device).rate == 0.1


def test_leaning_toward_the_training_set_is_not_copying():
    """Every sample beats the decoys, yet is no closer to one training point than to eleven others."""
    train, heldout = np.split(np.random.default_rng(0).standard_normal((2200, 512)), [200])
    blends = np.stack([np.roll(train, shift, 0) for shift in range(12)]).mean(0)
    assert gpucopy.copy_rate(blends, train=train, heldout=heldout).rate == 0


def test_sparse_decoys_do_not_widen_the_threshold():
    """With 256 training images to a decoy, 150 chance matches can come before the first decoy's."""
    real = Matches(torch.linspace(0.6, 1, 5000).double(), torch.arange(5000))
    scores = torch.cat([torch.zeros(250), real.scores[:4750]])
    samples = Matches(scores, torch.arange(5000), torch.ones_like(scores), torch.arange(5000))
    assert decide(samples, real, 256, torch.zeros(5000, dtype=torch.bool)).threshold == 0


def test_false_alarms_are_rare():
    draws = (np.random.default_rng(seed).standard_normal((3, 300, 2 + seed % 20)) for seed in range(60))
    assert sum(gpucopy.copy_rate(q, train=t, heldout=p, device="cpu").rate > 0 for q, t, p in draws) == 0
