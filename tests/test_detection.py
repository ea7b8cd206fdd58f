"""Small versions of the rows in benchmarks/detection.py."""

import numpy as np
import pytest
from torch import nn

import gpucopy
from gpucopy.bench.planting import blend_toward_class_mean, distort, plant
from gpucopy.bench.tiles import photo_tiles
from tests.images import scenes

TRAIN, HELDOUT, FRESH = np.split(scenes(3200), [2000, 2600])
_references = {}


@pytest.fixture
def reference(device):
    if device not in _references:
        options = {"backbone": "pixels", "device": device, "pca_dim": 16}
        _references[device] = gpucopy.Reference(train=TRAIN, heldout=HELDOUT, **options)
    return _references[device]


def rng():
    return np.random.default_rng(0)


def assert_found(report, sources):
    share = np.mean(sources >= 0)
    assert report.verdict == "copying"
    assert report.copy_rate == pytest.approx(share, abs=share / 10 + 0.002)
    assert report.copy_rate_interval[0] <= share <= report.copy_rate_interval[1]
    assert np.mean([sources[copy.index] == copy.source for copy in report.copies]) >= 0.9


@pytest.mark.parametrize(
    "distortion", ["exact", "noise 4", "noise 12", "jpeg 75", "blur 0.7", "grey", "brighter", "mirrored", "shifted 2"]
)
@pytest.mark.parametrize("share", [0.05, 0.4])
def test_planted_copies_are_found(share, distortion, reference):
    images, sources = plant(FRESH, TRAIN, share, distortion, rng())
    assert_found(reference.evaluate(images), sources)


def test_copies_of_ten_images_are_named(reference):
    images, sources = plant(FRESH, TRAIN, 0.05, "noise 4", rng(), among=range(100, 110))
    report = reference.evaluate(images)
    assert_found(report, sources)
    assert {(image.source, image.copies) for image in report.most_copied} == {(source, 3) for source in range(100, 110)}


def test_copies_among_blurred_images(reference):
    images, sources = plant(np.stack(distort(FRESH, "blur 1", rng())), TRAIN, 0.2, "exact", rng())
    assert_found(reference.evaluate(images), sources)


def test_an_image_that_occurs_fifty_times_does_not_hide_its_copies(device):
    train = np.concatenate([distort(TRAIN[:1].repeat(50, 0), "noise 3", rng()), TRAIN[1:600]])
    images, sources = plant(FRESH, TRAIN[:1], 0.04, "noise 3", np.random.default_rng(1))
    report = gpucopy.evaluate(images, train=train, backbone="pixels", device=device)
    assert report.audit.train == pytest.approx(50 / len(train))
    report = gpucopy.evaluate(images, train=train, heldout=HELDOUT, backbone="pixels", device=device, pca_dim=None)
    assert {copy.index for copy in report.copies} == set(np.flatnonzero(sources >= 0))


@pytest.mark.parametrize("distortion", ["exact", "noise 12"])
def test_no_heldout_set(distortion, device):
    images, sources = plant(FRESH, TRAIN, 0.05, distortion, rng())
    report = gpucopy.evaluate(images, train=TRAIN, backbone="pixels", device=device)
    assert_found(report, sources)
    assert report.ct is None


@pytest.mark.parametrize("twin", [np.copy, lambda images: images[:, :, ::-1]], ids=["repeated", "mirrored"])
def test_a_training_set_stored_twice_does_not_hide_copies(twin, device):
    reference = gpucopy.Reference(
        train=np.concatenate([TRAIN[:500], twin(TRAIN[:500])]), backbone="pixels", device=device
    )
    report = reference.evaluate(np.concatenate([TRAIN[:30], FRESH[:270]]))
    assert (report.copy_rate, report.audit.train, reference.evaluate(FRESH).copy_rate) == (0.1, 1, 0)


@pytest.mark.parametrize("repeats", [1, 12])
def test_many_noisy_copies_of_a_small_training_set(repeats, device):
    train, sources = TRAIN[:40].repeat(repeats, 0), np.arange(400) % 40
    report = gpucopy.evaluate(distort(TRAIN[sources], "noise 30", rng()), train=train, backbone="pixels", device=device)
    assert report.copy_rate > 0.95
    assert all(copy.source == repeats * sources[copy.index] for copy in report.copies)
    assert report.audit.train == (repeats > 1)
    assert all(pair.index != pair.source for pair in report.audit.train_pairs)


def test_verdicts_without_copies(reference):
    spread = np.linalg.norm(FRESH.reshape(len(FRESH), -1) - 128.0, axis=1)
    narrow = [
        FRESH[spread.argsort()[:120]],
        blend_toward_class_mean(FRESH, np.arange(len(FRESH)) % 3, 0.5),
        np.stack(distort(FRESH[np.arange(600) % 10], "noise 4", rng())),
    ]
    harsh = np.clip(FRESH * 2.0 - 128, 0, 255).astype(np.uint8)
    reports = [reference.evaluate(images) for images in (FRESH, harsh, *narrow)]
    assert [report.verdict for report in reports] == ["nothing found", "underfitting", *["low diversity"] * 3]
    assert all(report.copy_rate == 0 and "No copies were found" in str(report) for report in reports)


def test_features_find_what_pixels_cannot(device):
    class Moments(nn.Module):
        """Blind to where pixels are."""

        def forward(self, images):
            return images.flatten(2).sort().values[:, :, 8::16]

    rolled = np.concatenate([np.roll(TRAIN[:60], (16, 16), axis=(1, 2)), FRESH[60:300]])
    report = gpucopy.evaluate(rolled, train=TRAIN[:500], heldout=HELDOUT[:300], backbone=Moments(), device=device)
    found = {(copy.index, copy.source, copy.by, copy.kind) for copy in report.copies}
    assert found >= {(i, i, "features", "likely") for i in range(60)}
    assert len(found) <= 66


def test_photographs_of_mixed_sizes(device):
    generated, heldout, train = np.split(photo_tiles(64), [150, 220])
    images, sources = plant(list(generated), train, 0.2, "smaller 2, jpeg 60, turned 2", rng())
    assert_found(gpucopy.evaluate(images, train=train, heldout=heldout, backbone="pixels", device=device), sources)


def test_audit_finds_duplicates_in_the_real_data(device):
    train, heldout = TRAIN[:500].copy(), HELDOUT[:200].copy()
    train[:5], heldout[:8] = train[100:105, :, ::-1], distort(train[200:208], "jpeg 75", rng())
    generated = np.concatenate([train[300:302], FRESH[:198]])
    report = gpucopy.evaluate(generated, train=train, heldout=heldout, backbone="pixels", device=device, pca_dim=None)
    assert (report.audit.train, report.audit.heldout, report.audit.generated) == (10 / 500, 8 / 200, 2 / 200)
    assert {abs(pair.index - pair.source) for pair in report.audit.train_pairs} == {100}
    assert {(copy.index, copy.source, copy.kind) for copy in report.copies} == {(0, 300, "whole"), (1, 301, "whole")}
