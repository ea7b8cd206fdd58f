import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from gpucopy.cli import main
from gpucopy.cli.options import help_text
from gpucopy.cli.parser import parse
from tests.images import scenes, write_folder

ROLES = ["--train", "train.npz", "--heldout", "heldout", "--generated", "generated.npy"]
EVALUATE = ["evaluate", *ROLES, "--backbone", "pixels", "--pca-dim", "null", "--device", "cpu"]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    train, heldout, generated = np.split(scenes(1333), [1030, 1200])
    generated[:40] = train[500:540]
    monkeypatch.chdir(tmp_path)
    np.savez("train.npz", train)
    np.save("generated.npy", generated)
    write_folder(tmp_path / "heldout", heldout)


def report(folder):
    return json.loads(Path(folder, "report.json").read_text())


def test_evaluate_and_the_release_check(capsys):
    assert main([*EVALUATE, "--out", "first", "--fail-above", "0.5"]) == 0
    assert "Verdict: copying. 40 of 133" in capsys.readouterr().out
    assert main([*EVALUATE, "--out=second", "--fail_above=0.1"]) == 1
    for name in "report.json", "copies.csv", "samples.csv":
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()


def test_a_closed_pipe_does_not_lose_the_report(monkeypatch):
    monkeypatch.setattr("gpucopy.cli.evaluate.say", Mock(side_effect=BrokenPipeError))
    assert main([*EVALUATE, "--out", "kept"]) == 2
    assert len(report("kept")["copies"]) == 40


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_config_as_windows_saves_it(encoding):
    Path("heldout").rename("données 猫")
    lines = ["train: train.npz", "heldout: données 猫", "generated: generated.npy", "value_range: [-1, 1]", "seed: 3"]
    Path("réglages.yaml").write_text("\n".join(lines), encoding, newline="\r\n")
    _, options = parse(["evaluate", "--seed", "5", "--config", "réglages.yaml", "--config", "fast", "--skip-corrupt"])
    chosen = [options[name] for name in ("train", "heldout", "value_range", "seed", "backbone", "skip_corrupt")]
    assert chosen == ["train.npz", "données 猫", (-1, 1), 5, "pixels", True]


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        *((f"--value-range{text}", "value_range", (-1, 1)) for text in (" -1 1", "=-1,1", " (-1,1)", " [-1, 1]")),
        ("--pca-dim None", "pca_dim", None),
        ("--no-cache", "cache", False),
        ("--heldout a.tar b.tar --seed 1", "heldout", ["a.tar", "b.tar"]),
        ("--heldout 2024", "heldout", "2024"),
    ],
)
def test_usual_spellings(words, name, value):
    assert parse(["evaluate", "--train", "a", "--generated", "b", *words.split()])[1][name] == value


@pytest.mark.parametrize("preset", ["evaluate", "fast", "dgm-eval", "configs/fid.yaml"])
def test_presets_parse(preset):
    assert parse(["evaluate", "--config", preset, *ROLES])[1]["train"] == "train.npz"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--generated", "nan.npy"], "generated has NaN or infinite values"),
        (["--generated", "narrow.npy"], "generated has 7, train (by pixels) has 3072. An (n, d) array counts as"),
        (["--generated", "empty"], "holds no images"),
        (["--config", "blank.yaml"], "leaves fail_above blank"),
        (["--config", "twice.yaml"], "sets fail_above 2 times"),
        (["--fail-above", ""], "--fail-above needs a value"),
        (["--write-clean", "few.npy"], "exists already"),
        (["--generated", "signed.npy"], "outside value_range (0, 1)"),
        (["--generated", "a", "--generated", "b"], "given twice"),
        (["--backbon", "pixels"], "Did you mean --backbone?"),
        (["--config", "typo.yaml"], "sede"),
        (["--config", "nothing.yaml"], "the presets are"),
        (["--precision", "half"], "--precision cannot be half. It takes one of auto, float32, float16"),
        (["--batch-size", "1.5"], "--batch-size cannot be 1.5. It takes a whole number."),
        (["--fail-above", "x"], "--fail-above cannot be 'x'."),
        (["--fail-above", "5"], "--fail-above cannot be 5. It takes a number from 0 to 1."),
        (["--backbone", "dinov2-small", "--weights", "missing.pt"], "could not be loaded"),
        (["--out", "few.npy/report"], "not a writable folder"),
    ],
)
def test_mistakes_get_one_message(extra, message, capsys):
    Path("empty").mkdir()
    Path("typo.yaml").write_text("sede: 1")
    Path("blank.yaml").write_text("fail_above:\nseed: 1")
    Path("twice.yaml").write_text("fail_above: 0\nseed: 1\nfail_above: 1")
    arrays = {
        "nan": np.full((50, 3072), np.nan),
        "narrow": np.ones((50, 7)),
        "few": scenes(3),
        "signed": scenes(50) / 128 - 1,
    }
    for name, array in arrays.items():
        np.save(name, array)
    Path("roles.yaml").write_text("{train: train.npz, generated: generated.npy, backbone: pixels}")
    assert main(["evaluate", "--config", "roles.yaml", *extra]) == 2
    error = capsys.readouterr().err
    assert error.startswith("gpucopy: error:")
    assert message in error


def test_unreachable_weights(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-m", "gpucopy", "evaluate", *ROLES], env=offline, capture_output=True, text=True
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "give its path as weights" in result.stderr


def test_help_imports_no_torch():
    program = "import sys, gpucopy.cli\ntry: gpucopy.cli.main(['evaluate', '--help'])\n"
    program += "finally: assert 'torch' not in sys.modules"
    assert (
        "--generated"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    )


def test_help_shows_spellings_that_parse():
    text = " ".join(help_text("benchmark").split())
    mapping, metrics = "{generated: [-1, 1], train: [0, 1]}", "[copy_rate, ct, frechet_distance, precision_recall]"
    assert "--no-cache or --cache false turns it off" in text
    assert mapping in text
    assert metrics in text
    _, options = parse(
        ["benchmark", "--config", "planted", "--no-cache", "--value-range", mapping, "--metrics", metrics]
    )
    assert options["cache"] is False
    assert options["value_range"] == {"generated": (-1, 1), "train": (0, 1)}
    assert options["metrics"] == ["copy_rate", "ct", "frechet_distance", "precision_recall"]


def test_demo_finds_its_planted_copies():
    assert main(["demo", "--backbone", "pixels"]) == 0
    kinds = [copy["kind"] for copy in report("gpucopy-demo")["copies"]]
    assert sorted(kinds) == ["partial"] * 3 + ["whole"] * 7


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    return subprocess.run(
        [*launcher, "--master-port", "29617", *arguments], capture_output=True, text=True, timeout=240
    )


def test_two_processes_give_the_single_process_report():
    result = torchrun("-m", "gpucopy", *EVALUATE, "--out", "two", "--cache", "false")
    assert (result.returncode, result.stdout.count("Verdict")) == (0, 1), result.stderr
    main([*EVALUATE, "--out", "one"])
    assert report("two") == report("one")


def test_a_failure_on_one_rank_keeps_a_sweep_in_step():
    Path("run").mkdir()
    for number in range(3):
        torch.save({"weight": torch.tensor([[float(number)]])}, f"run/{number}.pt")
    Path("model.py").write_text("""
import os, numpy, torch
def sample(model, count):
    if (model.weight.item(), os.environ["RANK"]) == (0, "0"):
        raise MemoryError("on this rank alone")
    return numpy.load("train.npz")["arr_0"][:count] if model.weight == 2 else numpy.load("generated.npy")[-count:]
""")
    model = ["--model=torch.nn.Linear", "--model-args={in_features: 1, out_features: 1, bias: false}"]
    small = ["--config=fast", "--no-quality", "--num-samples=60", "--device=cpu"]
    torchrun("-m", "gpucopy", "checkpoints", "run", "--train=train.npz", "--sample=model.sample", *model, *small)
    rows = json.loads(Path("gpucopy-checkpoints/checkpoints.json").read_text())["checkpoints"]
    assert [row["copy_rate"] for row in rows] == [None, 0, 1]


def test_when_one_process_dies_the_other_fails():
    """Started by hand, since torchrun itself would stop the survivor."""
    program = "import os, sys; from gpucopy import cli; from gpucopy.embedding import pipeline\n"
    program += "if os.environ['RANK'] == '1': pipeline.embed_jobs = lambda *_: os._exit(9)\nsys.exit(cli.main())"
    job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29618"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", program, *EVALUATE], env=job | {"RANK": r, "LOCAL_RANK": r})
        for r in "01"
    ]
    assert [rank.wait(120) for rank in ranks] == [2, 9]
    assert not Path("gpucopy-evaluate").exists()
