import csv
import json
from pathlib import Path

import numpy as np
import pytest

from gpucopy.bench.data import Data
from gpucopy.cli import main
from gpucopy.settings import Settings
from tests.images import scenes, write_folder


def study(preset, folder, *extra):
    """Runs a preset at its quick size. Returns each value's means, in the order of the generators and sweeps."""
    assert main(["benchmark", "--config", str(preset), "--quick", "--out", str(folder), *extra]) == 0
    means = {}
    for mean in json.loads((folder / "benchmark.json").read_text())["means"]:
        means.setdefault(mean["name"], []).append(mean["mean"])
    assert "<img" in (folder / "index.html").read_text()
    return means


def test_kde_on_moons(tmp_path, device):
    means = study("moons-kde", tmp_path, "--device", str(device))
    narrow, fitting, wide = means["ct"]
    assert narrow < -10 < -2 < fitting < 2 < 5 < wide
    assert np.argmax(means["heldout_likelihood"]) == 1
    assert max(means["frechet_distance"][:2]) < 0.01 < means["frechet_distance"][2]
    assert min(means["prd_precision"][:2]) > 0.98


def test_mixture_on_moons(tmp_path):
    means = study("moons-mixture", tmp_path)
    assert means["copy_rate"] == pytest.approx([0, 0.35], abs=0.03)
    assert abs(means["ct"][1]) < means["ct"][0] / 2


def test_kde_and_vaes(tmp_path, device):
    means = study("mnist", tmp_path, "--device", str(device))
    assert means["ct"][0] < -5 < 5 < means["ct"][1]
    assert means["copy_rate"] == pytest.approx([1, 0, 0, 0], abs=0.02)
    assert means["cell_z/0"][0] < 0


def test_planted(tmp_path):
    means = study("planted", tmp_path)
    assert means["copy_rate"] == pytest.approx(means["true_rate"], abs=0.02)
    assert means["true_rate"] == [0, 0, 0.2, 0.2, 0, 0, 0]


def test_power(tmp_path):
    assert study("power", tmp_path)["copy_rate_detects"] == [0, 1]


def parrot(data, count, rng, repeats):
    return data.train[rng.permutation(len(data.train))[: count // repeats]].repeat(repeats, 0)


def test_a_users_own_generator_and_samples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, images in zip(("train", "samples"), np.split(scenes(200), 2), strict=True):
        write_folder(tmp_path / name, images)
    text = """
train: train
backbone: pixels
num_samples: 60
metrics: [copy_rate]
generators:
  - {name: "=<b>mine</b> $x^$", samples: samples}
  - {kind: tests.test_benchmark.parrot, args: {repeats: 2}}
"""
    Path("mine.yaml").write_text(text)
    assert study("mine.yaml", tmp_path / "out")["copy_rate"] == [0, 1]
    assert "<b>mine" not in Path("out/index.html").read_text()
    assert next(csv.DictReader(Path("out/benchmark.csv").read_text().splitlines()))["generator"].startswith("'=")
    Path("mine.yaml").write_text(text.replace("repeats", "repeat"))
    assert main(["benchmark", "--config", "mine.yaml"]) == 2
    assert "repeats" in capsys.readouterr().err


def own_study(folder, *generators, options=""):
    np.save(folder / "train.npy", scenes(400, side=48))
    text = f"{{train: {folder / 'train.npy'}, train_size: 200, backbone: pixels, num_samples: 100, seeds: 1, {options}"
    (folder / "study.yaml").write_text(f"{text} metrics: [copy_rate], generators: [{', '.join(generators)}]}}")
    return folder / "study.yaml"


@pytest.mark.parametrize("distortion", ["exact", "smaller 1.2"])
def test_real_images_are_framed_once(distortion, tmp_path):
    generator = f"{{kind: planted, args: {{share: 0.4, distortion: {distortion}}}}}"
    assert study(own_study(tmp_path, generator, options="resize: 40, crop: 32,"), tmp_path)["copy_rate"] == [0.4]


def test_generators_of_one_name_are_not_averaged(tmp_path, capsys):
    config = own_study(tmp_path, "{kind: planted, args: {share: 0}}", "{kind: planted, args: {share: 0.4}}")
    assert main(["benchmark", "--config", str(config), "--out", str(tmp_path)]) == 2
    assert "2 generators are called 'planted'" in capsys.readouterr().err


def test_a_late_failure_keeps_the_draws_before_it(tmp_path):
    config = own_study(tmp_path, "{kind: planted, args: {share: 0.4}, sweep: {num_samples: [100, 999]}}")
    assert main(["benchmark", "--config", str(config), "--out", str(tmp_path)]) == 2
    assert json.loads((tmp_path / "unfinished" / "benchmark.json").read_text())["means"][0]["mean"] == 0.4


@pytest.mark.parametrize("form", [np.array, list])
def test_train_and_unseen_images_do_not_overlap(form):
    images = scenes(100)
    data = Data(form(images), None, 40, None, "pixels", Settings(), unseen_size=50)
    assert np.array_equal(data.train, images[:40]) and np.array_equal(data.unseen, images[40:90])
    assert len(data.reference.train) == 40
