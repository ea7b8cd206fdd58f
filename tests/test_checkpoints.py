import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from safetensors.torch import save_file

import gpucopy
from gpucopy.checkpoints import sweep
from gpucopy.cli import main
from tests.toy import FRESH, HELDOUT, TRAIN, Toy, ValidatingToy

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
MODEL = ["--model", "tests.toy.Toy"]


@pytest.fixture
def run(tmp_path, monkeypatch, device):
    """Sweeps the folder run/, and returns the exit status and the table."""
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    np.save("train.npy", TRAIN)
    np.save("heldout.npy", HELDOUT)

    def sweep(*extra, heldout=False):
        roles = ["--train", "train.npy", *(["--heldout", "heldout.npy"] if heldout else ["--quality", "false"])]
        status = main(
            ["checkpoints", "run", *roles, "--backbone=pixels", "--num-samples=100", f"--device={device}", *extra]
        )
        table = Path("gpucopy-checkpoints/checkpoints.json")
        return status, json.loads(table.read_text())["checkpoints"] if table.exists() else []

    return sweep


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
    assert "allow_pickle" in rows[0]["error"]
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


def test_a_rank_that_loses_step_stops_the_sweep_with_an_error(run, monkeypatch, capsys):
    def fail(*_):
        monkeypatch.setattr(sweep.team, "size", lambda: 2)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(gpucopy.Reference, "evaluate", fail)
    for step in 1, 2:
        np.save(f"run/{step}.npy", FRESH[:100])
    assert run()[0] == 2
    assert "has lost step with the others: out of memory" in capsys.readouterr().err


def test_ready_samples(run):
    np.save("run/epoch-2.npy", FRESH[:100])
    np.save("run/epoch-10.npy", torch.cat([TRAIN[:50], FRESH[:50]]))
    assert [(row["step"], row["copy_rate"]) for row in run()[1]] == [(2, 0), (10, 0.5)]


def test_diffusers_pipeline_and_its_checkpoint_folders(run):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    trained, averaged = (diffusers.UNet2DModel(8, **blocks, norm_num_groups=2, layers_per_block=1) for _ in range(2))
    diffusers.DDPMPipeline(averaged, diffusers.DDPMScheduler()).save_pretrained("run")
    trained.save_pretrained("run/checkpoint-5/unet")
    averaged.save_pretrained("run/checkpoint-5/unet_ema")
    status, rows = run("--sample-args", '{"num_inference_steps": 2}')
    assert (status, [row["checkpoint"] for row in rows]) == (0, ["checkpoint-5", "run"])
    early, final = (gpucopy.Report.load(Path("gpucopy-checkpoints", row["report"]).parent) for row in rows)
    assert early.closest == final.closest
