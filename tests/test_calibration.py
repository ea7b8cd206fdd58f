import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from gpucopy.stats import calibration


def test_the_precedence_count_has_the_distribution_of_a_permutation():
    samples, pairs, rank = 3, 7, 4
    orders = itertools.combinations(range(samples + pairs), samples)
    below = [sum(2 * (place - number) < rank for number, place in enumerate(places)) for places in orders]
    for hits in range(samples + 1):
        expected = np.mean(np.array(below) >= hits)
        assert calibration._tail(hits, hits, samples, 2 * pairs, rank) == pytest.approx(expected)


@pytest.mark.parametrize(("samples", "controls", "modes"), [(20, 400, 20), (400, 40, 400), (500, 100, 5)])
def test_false_alarms_stay_below_the_level(samples, controls, modes):
    """At a level that 400 draws can check. The last generator has collapsed to five images."""
    generator, sources = torch.Generator().manual_seed(0), torch.arange(samples) % modes
    draws = ((torch.rand(modes, generator=generator), torch.rand(controls, generator=generator)) for _ in range(400))
    alarms = sum(calibration.flag(own[sources], sources, real.sort().values, 0.05, 1).any() for own, real in draws)
    assert alarms <= 0.05 * 400


def test_the_level_holds_where_each_match_gives_two_controls():
    draws = torch.rand(3000, 100 + 1000, generator=torch.Generator().manual_seed(0))
    alarms = 0
    for scores, matches in zip(draws[:, :100], draws[:, 100:].sort().values, strict=True):
        pvalue = calibration.precedence_pvalue(
            scores, torch.arange(100), matches.repeat_interleave(2), calibration.EXCESS
        )
        alarms += pvalue <= calibration.FALSE_ALARMS
    assert alarms <= calibration.FALSE_ALARMS * len(draws)


def test_most_flags_are_right_and_a_clear_gap_is_not_crossed():
    generator, sources = torch.Generator().manual_seed(0), torch.arange(1000)
    wrong = {}
    for name, top in ("overlapping", 0.03), ("separate", 1e-6):
        shares = []
        for _ in range(30):
            scores, controls = (
                torch.rand(1000, generator=generator),
                torch.rand(5000, generator=generator).sort().values,
            )
            scores[:200] = top * scores[:200] ** 4
            flags = calibration.flag(scores, sources, controls, calibration.FALSE_ALARMS, 1)
            assert flags[:200].sum() > 120
            shares.append(float(flags[200:].sum() / flags.sum()))
        wrong[name] = np.mean(shares)
    assert wrong["overlapping"] < calibration.FALSE_DISCOVERIES
    assert wrong["separate"] < 0.01


def test_known_copies_help_weak_matches_but_not_honest_samples():
    generator, sources = torch.Generator().manual_seed(0), torch.arange(1000)
    controls, honest = torch.linspace(0.001, 1, 1000), torch.rand(1000, generator=generator)
    weak = honest.clone()
    weak[:300] *= 0.03  # ten times chance, as a generator of one class could reach

    def flagged(scores, known):
        scores = scores.masked_fill(sources >= 1000 - known, -torch.inf)
        return calibration.flag(scores, sources, controls, calibration.FALSE_ALARMS, 1)

    assert not flagged(weak, known=0).any()
    assert not flagged(weak, known=1).any()
    assert not flagged(honest, known=200).any()
    assert flagged(weak, known=200)[:300].sum() > 280
    assert flagged(weak, known=200)[300:].sum() < 40


def test_conformal_pvalues_count_ties_against_the_sample():
    pvalues = calibration.conformal_pvalues(torch.tensor([0.0, 0.2, 0.9]), torch.tensor([0.1, 0.2, 0.3]))
    assert pvalues.tolist() == [0.25, 0.75, 1]


def test_the_interval_covers_the_true_rate():
    intervals = [calibration.wilson_interval(hits, 200) for hits in range(201)]
    for rate in 0.02, 0.1, 0.5:
        covers = [low <= rate <= high for low, high in intervals]
        assert stats.binom.pmf(np.arange(201), 200, rate)[covers].sum() > 0.93
