import base64
import json
import re
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from safetensors.torch import save_file

import gpucopy
from gpucopy.checkpoints import sweep, table
from gpucopy.checkpoints.finding import find_checkpoints
from gpucopy.checkpoints.options import ModelOptions
from tests import toy
from tests.toy import FRESH, HELDOUT, TRAIN, Toy, ValidatingToy

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
MODEL = ["--model", "tests.toy.Toy"]


@pytest.fixture
def run(tmp_path, monkeypatch, device):
    """Sweeps the folder run/, and returns the exit status and the table."""
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    np.save("heldout.npy", HELDOUT)

    def run_sweep(*extra, heldout=False):
        with_heldout = ["--heldout", "heldout.npy", "--quality=true"] if heldout else []
        return toy.sweep(*with_heldout, f"--device={device}", *extra)

    return run_sweep


def weights(share, prefix=""):
    return {prefix + name: tensor for name, tensor in Toy(share).state_dict().items()}


def test_agrees_with_the_callback(run, device):
    logged = []
    note = pl.callbacks.LambdaCallback(
        on_train_epoch_end=lambda trainer, _: logged.append(dict(trainer.callback_metrics))
    )
    watch = gpucopy.MemorizationCallback("sample", num_samples=100, backbone="pixels")
    callbacks = [
        watch,
        note,
        pl.callbacks.WeightAveraging(use_buffers=False),
        pl.callbacks.ModelCheckpoint("run", save_top_k=-1),
    ]
    pl.Trainer(accelerator=device.type, devices=1, max_epochs=2, callbacks=callbacks, logger=False).fit(
        ValidatingToy(-0.4, 0.06)
    )
    status, rows = run(*MODEL, "--fail-above", "0.1", heldout=True)
    assert (status, [row["step"] for row in rows], rows[0]["copy_rate"]) == (1, [10, 20], 0)
    for row, values in zip(rows, logged, strict=True):
        assert (row["copy_rate"], row["ct"]) == (values["gpucopy/copy_rate"], values["gpucopy/ct"])
        assert Path("gpucopy-checkpoints", row["report"]).exists()
    page = Path("gpucopy-checkpoints/index.html").read_text()
    assert f'It starts at <a href="{rows[1]["report"]}">' in page
    assert page.count("<img") == 3
    assert run(*MODEL, "--ema", "false")[1][1]["copy_rate"] == 0.8


def test_forms_of_weights_in_training_order(run):
    torch.save({}, "run/optimizer.pt")
    torch.save(weights(0.2), "run/step9.pt")
    save_file(weights(0.3, "_orig_mod."), "run/step10.safetensors")
    torch.save(
        {"model": weights(0.0), "ema": weights(0.4, "module.") | {"n_averaged": torch.ones(1)}}, "run/step1k.pth"
    )
    torch.save(
        {name.replace("net.", "net._orig_mod."): tensor for name, tensor in weights(0.5).items()}, "run/final.pt"
    )
    assert [row["copy_rate"] for row in run(*MODEL)[1]] == [0.2, 0.3, 0.4, 0.5]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_broken_checkpoints_do_not_lose_the_rest(run):
    torch.save({"state_dict": weights(0.2), "extra": Trap()}, "run/1.pt")
    torch.save({"other": torch.ones(1)} | weights(0.2), "run/2.pt")
    Path("run/3.ckpt").write_bytes(Path("run/2.pt").read_bytes()[:500])
    torch.save({"state_dict": weights(0.3)}, "run/4.pt")
    torch.save({"state_dict": weights(0.4), "args": Namespace(rate=1)}, "run/5.pt")
    status, rows = run(*MODEL)
    assert (status, [row["copy_rate"] for row in rows]) == (2, [None, None, None, 0.3, None])
    assert "--allow-pickle" in rows[0]["error"]
    assert "Unexpected: other" in rows[1]["error"]
    assert not Path("sprung").exists()
    assert run(*MODEL, "--allow-pickle")[1][4]["copy_rate"] == 0.4


def test_resumes_and_notices_changes(run, monkeypatch):
    loaded, load = [], sweep.load_model

    def counting(checkpoint, *rest):
        loaded.append(checkpoint.name)
        if loaded == ["1.pt", "2.pt"]:
            raise KeyboardInterrupt
        return load(checkpoint, *rest)

    monkeypatch.setattr(sweep, "load_model", counting)
    torch.save(weights(0.2), "run/1.pt")
    torch.save(weights(0.3), "run/2.pt")
    assert (run(*MODEL)[0], run(*MODEL)[0], loaded) == (130, 0, ["1.pt", "2.pt", "2.pt"])
    torch.save(weights(0.5), "run/1.pt")
    assert [row["copy_rate"] for row in run(*MODEL)[1]] == [0.5, 0.3]
    run(*MODEL, "--seed", "1")
    assert loaded[3:] == ["1.pt", "1.pt", "2.pt"]


def test_a_rank_that_fails_in_shared_work_stops_the_sweep_with_an_error(run, monkeypatch, capsys):
    def fail(*_):
        monkeypatch.setattr(sweep.distributed, "size", lambda: 2)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(gpucopy.Reference, "evaluate", fail)
    for step in 1, 2:
        np.save(f"run/{step}.npy", FRESH[:100])
    assert run()[0] == 2
    assert "failed in work that all ranks share, so the job must stop: out of memory" in capsys.readouterr().err


class Configured(pl.LightningModule):
    """Takes a config, builds its layers late, keeps its average beside the weights and leaves some of those out."""

    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.strict_loading = False

    def configure_model(self):
        self.toy = Toy(0.0)

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["toy.share"] = checkpoint["average"] * self.hparams.gain

    def sample(self, count):
        return self.toy.sample(count)


def test_a_lightning_checkpoint_loads_as_lightning_loads_it(run):
    saved = {"hyper_parameters": {"gain": 2}, "hparams_name": "config", "pytorch-lightning_version": pl.__version__}
    torch.save(saved | {"state_dict": {"toy.share": torch.tensor(0.0)}, "average": torch.tensor(0.2)}, "run/1.ckpt")
    assert Configured.load_from_checkpoint("run/1.ckpt").toy.share.item() == pytest.approx(0.4)
    assert run("--model", "tests.test_checkpoints.Configured")[1][0]["copy_rate"] == 0.4


@pytest.mark.parametrize(
    "steps",
    [
        {"ckpt_1000_fid12.5": 1000, "ckpt_2000_fid9.1": 2000},
        {"unet256_500_fp16": 500, "unet256_5k_fp16": 5000, "unet256_last_fp16": None},
        {"256x256_900": 900, "256x256_1000": 1000},
        {"run2/model-70": 70, "run2/last-v1": None},
        {"v2_3000_cfg7": 3000},
        {"checkpoint-9/model": 9, "checkpoint-10/model": 10},
    ],
)
def test_steps_in_names(steps, tmp_path):
    for name in steps:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.pt").touch()
    found = find_checkpoints([str(tmp_path)], ModelOptions(model="any"), Path("out"))
    assert [(each.name.removesuffix(".pt"), each.step) for each in found] == list(steps.items())


def test_every_kind_of_archive_is_a_sample_set(tmp_path):
    files = [tmp_path / name for name in ("1.NPZ", "2.tar.gz", "3.tgz", "4.parquet")]
    for file in files:
        file.touch()
    for runs in [tmp_path], files:
        found = find_checkpoints(list(map(str, runs)), ModelOptions(), Path("out"))
        assert [(each.location, each.step) for each in found] == [(str(file), n) for n, file in enumerate(files, 1)]


def test_a_reports_problems_reach_the_terminal_and_the_page(run, capsys):
    np.save("run/1.npy", HELDOUT[:100])
    assert "swapped" in run("--heldout=heldout.npy")[1][0]["problems"]
    assert "swapped" in capsys.readouterr().out
    assert "swapped" in Path("gpucopy-checkpoints/index.html").read_text()


def test_real_data_is_checked_before_any_sampling(run):
    np.save("heldout.npy", HELDOUT * 2 - 1)
    torch.save(weights(0.2), "run/1.pt")
    assert run(*MODEL, heldout=True) == (2, [])


def test_ready_samples(run):
    np.save("run/epoch-2.npy", FRESH[:100])
    np.save("run/epoch-10.npy", torch.cat([TRAIN[:50], FRESH[:50]]))
    assert [(row["step"], row["copy_rate"]) for row in run()[1]] == [(2, 0), (10, 0.5)]


def test_the_page_shows_intervals_and_marks_the_first_verified_copy(tmp_path):
    def row(step, rate, verified):
        figures = {"copy_rate": rate, "copy_rate_low": rate / 2, "copy_rate_high": rate + 0.1}
        names = {"checkpoint": f"<b>{step}", "step": step, "report": "report.html", "verified_copies": verified}
        return dict.fromkeys(table.COLUMNS) | figures | names

    rows = [row(1, 0, 0), row(2, 0.1, 0), row(3, 0.4, 5)]
    table.write_table(rows, tmp_path)
    table.write_page(rows, tmp_path)
    stored, page = json.loads((tmp_path / "checkpoints.json").read_text()), (tmp_path / "index.html").read_text()
    landmarks = [stored[name] for name in ("last_before_copying", "copying_starts", "first_verified_copy")]
    assert landmarks == ["<b>1", "<b>2", "<b>3"]
    assert "<b>" not in page
    assert "40.0% (20.0% to 50.0%)" in page
    plot = base64.b64decode(re.search('base64,(.*?)"', page)[1]).decode()
    assert all(part in plot for part in ('id="intervals"', "first verified copy", "first likely copy"))


class Conditional(Toy):
    """Copies for one class or prompt only."""

    def sample(self, count, labels):
        return torch.where(labels[:, None, None, None] == 2, TRAIN[:count], FRESH[:count])

    def describe(self, count, prompts):
        return self.sample(count, torch.tensor([len(prompt) for prompt in prompts]))


def test_a_model_gets_classes_or_prompts_and_each_sample_keeps_its_own(run):
    def rates(*options):
        _, (row,) = run("--model=tests.test_checkpoints.Conditional", "--device=cpu", "--num-samples=12", *options)
        if row["error"]:
            return row["error"]
        report = gpucopy.Report.load(Path("gpucopy-checkpoints", row["report"]).parent)
        assert [(sample.batch_size, sample.batch_position) for sample in report.samples[10:]] == [(12, 10), (12, 11)]
        return {label: group.rate for label, group in report.groups.items()}

    np.save("train.npy", TRAIN[:12])
    torch.save(weights(0.0), "run/1.pt")
    assert rates("--classes=4") == {0: 0, 1: 0, 2: 1, 3: 0}
    for prompt in "ox", "ax":  # a changed file is noticed
        Path("prompts.txt").write_text(f"a cat\n\n{prompt}\n")
        assert rates("--prompts=prompts.txt", "--sample=describe") == {"a cat": 0, prompt: 1}
    assert "needs labels" in rates()
    assert "has no argument" in rates("--classes=4", "--sample=describe")


def test_a_release_check_that_means_nothing_exits_with_2(run, capsys):
    np.save("train.npy", TRAIN[:12])
    np.save("run/1.npy", FRESH[:12])
    np.save("run/2.npy", torch.zeros(12, 3, 32, 32))
    assert (run()[0], run("--fail-above=0.5")[0]) == (0, 2)
    assert "cannot judge 2.npy" in capsys.readouterr().err
    assert "The check is incomplete" in Path("gpucopy-checkpoints/index.html").read_text()


def test_a_private_sweep_stores_no_prompt(run):
    torch.save(weights(0.0), "run/1.pt")
    np.save("train.npy", TRAIN[:12])
    Path("prompts.txt").write_text("secret caption\nox\n")
    options = ["--model=tests.test_checkpoints.Conditional", "--device=cpu", "--prompts=prompts.txt", "--private"]
    for sample, status in ("describe", 0), ("sample", 2):
        assert run(*options, "--num-samples=12", "--sample", sample)[0] == status
        assert not [
            file for file in Path("gpucopy-checkpoints").rglob("*.*") if file.is_file() and "secret" in file.read_text()
        ]


def test_a_private_sweep_refuses_a_folder_of_public_reports(run, capsys):
    torch.save(weights(0.0), "run/1.pt")
    np.save("train.npy", TRAIN[:12])
    options = ["--model=tests.toy.Toy", "--device=cpu", "--num-samples=12"]
    assert run(*options)[0] == 0
    assert run(*options, "--private")[0] == 2
    assert "not private" in capsys.readouterr().err
