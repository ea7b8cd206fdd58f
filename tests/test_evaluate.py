import json
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import gpucopy
from gpucopy.errors import InputError
from tests.images import scenes, write_folder

TRAIN, HELDOUT, GENERATED = np.split(scenes(450), 3)
GENERATED[:30] = TRAIN[50:80]
NETWORK = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten())
STORED = Path(__file__).parent / "stored"


def evaluate(generated=GENERATED, **changes):
    return gpucopy.evaluate(generated, **{"train": TRAIN, "heldout": HELDOUT, "backbone": NETWORK} | changes)


def test_report_is_repeatable_and_round_trips(tmp_path, device):
    report = evaluate(device=device, quality=True)
    assert (report.copy_rate, report.verdict) == (0.2, "copying")
    assert {(copy.index, copy.source) for copy in report.copies} == {(i, 50 + i) for i in range(30)}
    assert report.to_dict() == evaluate(device=device, quality=True).to_dict()
    report.save(tmp_path)
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored == report.to_dict()
    assert (stored["ct"], stored["version"], stored["counts"]["train"]) == (report.ct, 2, 150)
    assert {"backbone", "precision", "backend", "seed"} <= stored["settings"].keys()
    assert gpucopy.Report.load(tmp_path) == report
    assert "What was looked for" in gpucopy.Report.load(tmp_path)._repr_html_()


def test_agrees_with_the_functions_on_features(device):
    generated, train, heldout = (gpucopy.embed(each, NETWORK, device=device) for each in (GENERATED, TRAIN, HELDOUT))
    report = gpucopy.evaluate(generated, train=train, heldout=heldout, quality=True, device=device)
    assert report.ct == gpucopy.ct_test(generated, train=train, heldout=heldout, device=device).statistic
    assert report.ct == evaluate(device=device).ct
    assert report.copy_rate == gpucopy.copy_rate(generated, train=train, heldout=heldout, device=device).rate
    assert report.quality["frechet_distance"] == gpucopy.frechet_distance(generated, real=train, device=device)
    assert "<img" in report.to_html()
    assert evaluate(generated, device=device).copy_rate == report.copy_rate  # features against images


@pytest.mark.parametrize("backend", ["cdist", "faiss"])
def test_back_ends_give_the_same_report(backend):
    pytest.importorskip("faiss")
    ours, theirs = (evaluate(backend=each, device="cpu").to_dict() for each in ("auto", backend))
    assert theirs | {"settings": None} == ours | {"settings": None}


def test_sets_too_large_for_the_device_stay_on_the_host(device, monkeypatch):
    expected = evaluate(device=device, quality=True)
    for module in ["features"]:
        monkeypatch.setattr(f"gpucopy.{module}.fits_on", lambda *_: False)
    found = evaluate(device=device, quality=True)
    assert not found.images["train"].features.is_cuda
    assert (found.copies, found.ct, found.quality) == (expected.copies, expected.ct, pytest.approx(expected.quality))


def test_reference_saves_and_loads(tmp_path, device):
    reference = gpucopy.Reference(train=TRAIN, heldout=HELDOUT, backbone=NETWORK, cells=2, device=device)
    reference.save(tmp_path / "reference.safetensors")
    loaded = gpucopy.Reference.load(tmp_path / "reference.safetensors", backbone=NETWORK, device=device)
    assert loaded.evaluate(GENERATED) == reference.evaluate(GENERATED)
    with pytest.raises(InputError, match="Embed it again"):
        gpucopy.Reference.load(tmp_path / "reference.safetensors", backbone=NETWORK, crop=20)
    with pytest.raises(InputError, match="different backbones: train by Sequential"):
        gpucopy.Reference.load(tmp_path / "reference.safetensors", backbone="pixels").evaluate(GENERATED)


def test_version_1_files_open():
    stored, report = json.loads((STORED / "report-1.json").read_text()), gpucopy.Report.load(STORED / "report-1.json")
    assert_holds(report.to_dict() | {"version": 1}, stored)
    assert {copy.kind for copy in report.copies} == {"likely"}
    assert "No pair of pictures was verified" in report.to_html()

    again = gpucopy.Reference.load(STORED / "reference-1.safetensors").evaluate(STORED / "features-1.safetensors")
    assert {(copy.name, copy.source_name) for copy in again.copies} == {(c.name, c.source_name) for c in report.copies}


def assert_holds(new, old):
    """Everything in `old` is in `new`, which may have further keys at any depth."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for ours, theirs in zip(new, old, strict=True):
            assert_holds(ours, theirs)
    else:
        assert new == old


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "report.json").write_text('{"format": "gpucopy-report", "version": 99}')
    with pytest.raises(InputError, match="needs a newer gpucopy"):
        gpucopy.Report.load(tmp_path)


class Unreachable(nn.Module):
    def forward(self, images):
        raise AssertionError("images were embedded before every input was checked")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": ["cat", "dog"]}, "groups has 2 labels, but there are 150 samples"),
        ({"generated": GENERATED / 100}, "generated has pixel values .* outside value_range"),
        ({"heldout": "missing"}, "heldout: there is no file"),
        ({"heldout": TRAIN}, "train and heldout are the same data"),
        ({"heldout": np.full((50, 48), np.nan)}, "heldout has NaN"),
        ({"train": np.ones((50, 4)), "heldout": np.ones((50, 5)), "generated": np.ones((50, 4))}, "dimensions differ"),
        ({"train": None}, "train is needed"),
        ({"held_out": HELDOUT}, "Did you mean 'heldout'"),
        ({"cells": 0}, "cells must be a whole number"),
    ],
)
def test_all_inputs_are_checked_first(changes, message):
    with pytest.raises(InputError, match=message):
        evaluate(**changes, backbone=Unreachable())


def test_mistaken_roles(tmp_path):
    with pytest.raises(InputError, match="lies inside"):
        evaluate(train=write_folder(tmp_path, TRAIN[:30]), heldout=write_folder(tmp_path / "test", HELDOUT[:30]))
    np.savez(tmp_path / "batch.npz", TRAIN, mu=np.zeros(4), sigma=np.eye(4))
    with pytest.raises(InputError, match="ADM reference batch"):
        evaluate(train=tmp_path / "batch.npz")


def test_a_failed_save_leaves_the_old_report(tmp_path, monkeypatch):
    evaluate().save(tmp_path)
    before, write = {path.name: path.read_bytes() for path in tmp_path.iterdir()}, Path.write_text

    def fill_up(path, text, **options):
        write(path, text[:10], **options)
        if "csv" in path.name:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_up)
    with pytest.raises(OSError, match="No space"):
        evaluate(seed=1).save(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
