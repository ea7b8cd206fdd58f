import csv
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import gpucopy
from gpucopy.bench.data import Data
from gpucopy.bench.resampling import disjoint_draws, jackknife_sets, select_rows
from gpucopy.bench.summary import Measurement, Outcome, summarise
from gpucopy.cli import main
from gpucopy.embedding.details import Details
from gpucopy.embedding.embedded import Embedded
from gpucopy.settings import Settings
from gpucopy.stats.intervals import difference_interval, mean_interval
from gpucopy.stats.quality import QualityReference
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


def compare(folder, *options, metrics="frechet_distance, kernel_distance, precision_recall, ct", second="second.npy"):
    """Two saved sets of features, of which the second is shifted. Returns benchmark.json."""
    rng = np.random.default_rng(0)
    for name, count, shift in ("train", 300, 0), ("heldout", 150, 0), ("first", 200, 0), ("second", 200, 1):
        np.save(folder / f"{name}.npy", rng.standard_normal((count, 6)) + shift)
    (folder / "study.yaml").write_text(f"""
train: {folder / "train.npy"}
heldout: {folder / "heldout.npy"}
cells: 1
metrics: [{metrics}]
plots: [frechet_distance]
generators: [{{name: first, samples: {folder / "first.npy"}}}, {{name: second, samples: {folder / second}}}]
""")
    assert main(["benchmark", "--config", str(folder / "study.yaml"), "--out", str(folder), *options]) == 0
    return json.loads((folder / "benchmark.json").read_text())


def test_ready_sets_get_intervals_and_differences(tmp_path, capsys):
    stored = compare(tmp_path, metrics="frechet_distance, precision_recall, ct, fld")
    means = {(mean["generator"], mean["name"]): mean for mean in stored["means"]}
    for mean in means.values():
        low, high = mean["interval"]
        assert low <= mean["mean"] <= high and low < high
        assert (mean["draws"], mean["samples"], mean["std"]) == (1, 200, 0)
    whole = gpucopy.frechet_distance(np.load(tmp_path / "first.npy"), real=np.load(tmp_path / "train.npy"))
    assert means["first", "frechet_distance"]["mean"] == whole

    differences = {each["name"]: each for each in stored["differences"]}
    assert {(each["generator"], each["baseline"]) for each in differences.values()} == {("second", "first")}
    low, high = differences["frechet_distance"]["interval"]
    assert 0 < low < 6 < high  # a shift of 1 in each of six dimensions
    assert differences["fld"]["interval"][0] > 0
    page = (tmp_path / "index.html").read_text()
    assert "Fréchet distance (given features)" in page and "<strong>" in page and "±" not in page
    assert "second minus first" in capsys.readouterr().out


def test_ready_sets_honour_num_samples(tmp_path):
    np.save(tmp_path / "few.npy", np.random.default_rng(1).standard_normal((25, 6)))
    stored = compare(tmp_path, "--num-samples", "90", metrics="frechet_distance", second="few.npy")
    assert [(mean["draws"], mean["samples"]) for mean in stored["means"]] == [(2, 90), (1, 25)]
    assert stored["means"][0]["std"] > 0
    used, unequal, too_few = stored["notes"]
    assert "180 of its 200" in used and "set num_samples to 25" in unequal and "too high on sets this small" in too_few


def test_a_metric_that_lacks_heldout_data_is_refused_before_any_work(tmp_path, capsys):
    (tmp_path / "study.yaml").write_text("{train: missing, metrics: [fld], generators: [{kind: unseen}]}")
    assert main(["benchmark", "--config", str(tmp_path / "study.yaml"), "--out", str(tmp_path)]) == 2
    assert "fld needs heldout" in capsys.readouterr().err


def test_the_inception_score_comes_from_the_backbones_logits(tmp_path, monkeypatch, capsys):
    config = own_study(tmp_path, "{kind: unseen, args: {kind: ten repeated}}")
    config.write_text(config.read_text().replace("copy_rate", "inception_score"))
    assert main(["benchmark", "--config", str(config), "--out", str(tmp_path)]) == 2
    assert "needs the backbone inception" in capsys.readouterr().err

    # A classifier that is sure of a different class for each sample: the score is the size of a split.
    monkeypatch.setattr(gpucopy.Embedder, "has_logits", True)
    monkeypatch.setattr(gpucopy.Embedder, "logits", lambda _, features: 100 * torch.eye(len(features)))
    assert study(config, tmp_path)["inception_score"] == pytest.approx([10])


def numbered(count):
    return Embedded(torch.arange(count)[:, None].float(), None, str)


def test_resampling_repeats_no_sample():
    rng = np.random.default_rng(0)
    draws = disjoint_draws(numbered(100), 30, 5, rng)
    assert [len(draw) for draw in draws] == [30, 30, 30]
    assert len(torch.cat([draw.features for draw in draws]).unique()) == 90
    kept = torch.cat([each.features for each in jackknife_sets(draws[0], rng)])
    assert kept.unique(return_counts=True)[1].tolist() == [9] * 30


def test_selected_rows_keep_their_names_and_details():
    sizes = torch.tensor([[64, 64], [8, 8], [64, 64], [64, 64]], dtype=torch.int32)
    details = Details(sizes, luminance=torch.tensor([0, 2, 3]))
    images = Embedded(torch.arange(4.0)[:, None], None, str, positions=[0, 1, 5, 6], details=details)
    counts, variants = torch.tensor([1, 0, 0, 2], dtype=torch.uint8), {"features": torch.tensor([[0.1], [3], [4]])}
    chosen = select_rows(dataclasses.replace(images, variant_counts=counts, variants=variants), np.array([1, 3]))
    assert (chosen.variant_counts.tolist(), chosen.variants["features"].tolist()) == ([0, 2], [[3], [4]])
    assert (chosen.features.tolist(), chosen.details.luminance.tolist()) == ([[1], [3]], [3])
    assert [chosen.name(row) for row in range(2)] == ["1", "6"]


def test_the_interval_over_seeds_is_students():
    values = [1.0, 2.5, 2.0, 4.0]
    assert mean_interval(values) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    assert mean_interval([1.0]) is None


def test_no_copy_found_still_leaves_an_interval():
    measurement = Measurement("model", {}, 0, "copy_rate", "copy_rate", 0.0, 0.0)
    outcome = Outcome("model", {}, [measurement], [1000], jackknifed=[{"copy_rate": 0.0}] * 10)
    assert summarise([outcome]).means[0].interval == pytest.approx((0, 1 - 0.025 ** (1 / 1000)))
    outcome.measurements.append(measurement._replace(name="detection_limit", value=0.02))
    assert summarise([outcome]).means[0].interval == pytest.approx((0, stats.beta.ppf(0.975, 21, 980)))


def test_jackknife_intervals_cover_the_mean_and_the_difference():
    """On the Fréchet distance, whose mean at 60 samples is far above its limit of zero."""
    rng = np.random.default_rng(0)
    quality = QualityReference(torch.from_numpy(rng.standard_normal((500, 8))), "auto", torch.device("cpu"))
    values, intervals = [], []
    for _ in range(120):
        samples = Embedded(torch.from_numpy(rng.standard_normal((60, 8))), None, str)
        values.append(quality.frechet_distance(samples.features))
        jackknifed = [quality.frechet_distance(each.features) for each in jackknife_sets(samples, rng)]
        intervals.append(mean_interval(values[-1:], jackknifed))
    assert np.mean([low < np.mean(values) < high for low, high in intervals]) >= 0.9
    assert np.mean([high - low for low, high in intervals]) < 2 * (2 * 1.96 * np.std(values))
    pairs = [difference_interval(values[n], intervals[n], values[n + 1], intervals[n + 1]) for n in range(0, 120, 2)]
    assert np.mean([low < 0 < high for low, high in pairs]) >= 0.9
