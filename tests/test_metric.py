import copy
import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchmetrics import MetricCollection

import gpucopy
from gpucopy.errors import InputError
from gpucopy.monitor.core import Monitor
from gpucopy.monitor.sampling import Sampler
from gpucopy.randomness import seeded
from tests.images import scenes
from tests.toy import FRESH, HELDOUT, TRAIN

SAMPLES = torch.cat([TRAIN[:30], FRESH[:90]])


def make(**options):
    return gpucopy.MemorizationMetric(**{"train": TRAIN, "backbone": "pixels"} | options)


def floats(figures):
    return {name: value.item() for name, value in figures.items()}


def test_batches_in_any_form_give_the_figures_of_evaluate(device):
    options = {"heldout": HELDOUT, "quality": True, "seed": 3, "device": device}
    metric = make(**options, backbone=nn.AdaptiveAvgPool2d(4))
    pixels = (SAMPLES * 255).round().byte().permute(0, 2, 3, 1).numpy()
    metric.update(SAMPLES[:1].to(device))
    metric.update(pixels[1:50])
    metric.update([Image.fromarray(image) for image in pixels[50:52]])
    metric.update({"images": SAMPLES[52:]})
    expected = gpucopy.evaluate(SAMPLES, train=TRAIN, backbone=nn.AdaptiveAvgPool2d(4), **options)
    assert floats(metric.compute()) == pytest.approx(expected.metrics())
    assert (expected.copy_rate, metric.report.copies) == (0.25, expected.copies)


def test_behaves_as_other_metrics_do():
    metric = make(backbone=nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.Flatten()))
    assert metric(TRAIN[:30])["copy_rate"] == 1
    assert metric(FRESH[:90])["copy_rate"] == 0
    assert metric.compute()["copy_rate"] == 0.25
    assert (metric.state_dict(), list(metric.parameters())) == ({}, [])  # nothing of it enters a model's checkpoint

    both = MetricCollection({"old": metric, "new": copy.deepcopy(metric)})
    both["new"].reset()
    both.update(TRAIN[:30])
    assert sorted(floats(both.compute()).values()) == [0.4, 1]
    metric.reset()
    with pytest.raises(InputError, match="no samples"), pytest.warns(UserWarning, match="before the ``update``"):
        metric.compute()


def test_a_wrong_range_is_an_error_but_a_diverged_model_does_not_end_the_run():
    metric = make()
    with pytest.raises(InputError, match="value_range"):
        metric.update(SAMPLES * 4 - 2)
    with pytest.raises(InputError, match="takes a batch"):
        metric.update(SAMPLES[0])
    for damage in math.nan, 100:
        metric.update(SAMPLES)
        metric.update(SAMPLES * damage)
        with pytest.warns(UserWarning, match="figures are NaN"):
            assert metric.compute()["copy_rate"].isnan()
        metric.reset()
    metric.update(SAMPLES)
    assert metric.compute()["copy_rate"] == 0.25


def test_large_samples_keep_a_picture_for_the_page():
    images = scenes(50, 300)
    metric = make(train=images[:25])
    metric.update(images[25:])
    metric.compute()
    picture = metric.report.images["generated"].picture(3).permute(1, 2, 0).numpy()
    expected = np.asarray(Image.fromarray(images[28]).resize((256, 256)))
    assert np.abs(picture - expected.astype(float)).mean() < 2


def test_a_batch_shrinks_until_it_fits_and_each_sample_can_be_drawn_again():
    def sample(numbers):
        if len(numbers) > 20:
            raise torch.OutOfMemoryError
        return torch.rand(len(numbers), 3, 32, 32)

    sampler = Sampler(Monitor(TRAIN, None, "pixels", gpucopy.Settings(device="cpu")), batch_size=64)
    batches = sampler.draw(None, sample, 50)
    assert [len(batch.images) for batch in batches] == [12, 12, 12, 12, 2]
    for batch in batches:
        seed, batch_size, position = batch.draws[-1]
        torch.manual_seed(seed)
        again = torch.rand(batch_size, 3, 32, 32)[position]
        assert torch.equal(batch.images.thumbnails[-1], (again * 255).round().byte())
    assert len({batch.draws[0].seed for batch in batches}) == 5


def test_apples_generator_is_seeded_and_restored(monkeypatch):
    """A generator of the CPU stands in for it."""
    generator = torch.Generator().manual_seed(1)
    before = generator.get_state()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    with seeded(5):
        assert torch.equal(torch.rand(3, generator=generator), torch.rand(3))
    assert torch.equal(generator.get_state(), before)


def test_groups():
    metric = make()
    metric.update(TRAIN[:3], ["a", "a", "b"])
    metric.update(FRESH[:2], ("b", "c"))
    metric.compute()
    assert {label: group.rate for label, group in metric.report.groups.items()} == {"a": 1, "b": 0.5, "c": 0}
    with pytest.raises(InputError, match="one for each image"):
        metric.update(FRESH[:2], "ab")
    metric.update(FRESH[2:4])
    with pytest.raises(InputError, match="only 5 of 7 samples have a group"):
        metric.compute()
