"""A model whose averaged weights copy, and whose trained ones do not, in each layout that trainers save."""

import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.swa_utils import AveragedModel

from gpucopy.checkpoints.finding import find_checkpoints
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.checkpoints.weights import load_weights
from gpucopy.errors import InputError
from tests.toy import FRESH, TRAIN, sweep


def network(share):
    """Every parameter equals `share`. It has buffers too, which most averages leave out."""
    layers = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    for parameter in layers.parameters():
        nn.init.constant_(parameter, share)
    return layers


class Generator(nn.Module):
    """Copies only if all its parameters are the averaged ones."""

    def __init__(self, share=0.5):
        super().__init__()
        self.model = network(share)

    def sample(self, count):
        (share,) = torch.cat([parameter.flatten() for parameter in self.model.parameters()]).unique().tolist()
        return {0: FRESH, 1: TRAIN}[share][:count]


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


TRAINED, AVERAGED = Generator(0).state_dict(), Generator(1).state_dict()
PARAMETERS = [parameter.detach() for parameter in Generator(1).parameters()]
COUNTERS = {"decay": torch.tensor(0.999), "num_updates": torch.tensor(7)}
LIT_EMA = {key.replace(".", ""): value.detach() for key, value in network(1).named_parameters()} | COUNTERS
OPTIMIZER = torch.optim.Adam(Generator().parameters()).state_dict()
LAYOUTS = {
    "plain": {"model": TRAINED, "ema": AVERAGED},
    "callback": {"state_dict": TRAINED, "callbacks": {"EMA{'decay': 0.999}": {"ema_state_dict": AVERAGED}}},
    "callback-list": {"state_dict": TRAINED, "callbacks": {"EMACallback": {"shadow_params": PARAMETERS} | COUNTERS}},
    "latent-diffusion": {
        "state_dict": TRAINED | prefixed("model_ema.", LIT_EMA),
        "callbacks": {"ModelCheckpoint{'monitor': 'val/loss_ema'}": {"best_model_score": torch.tensor(0.1)}},
    },
    "stylegan": {"g": TRAINED, "d": nn.Linear(4, 4).state_dict(), "g_ema": AVERAGED, "g_optim": OPTIMIZER},
    "torch": {"net": prefixed("module.", TRAINED), "model_ema": AveragedModel(Generator(1)).state_dict()},
    "lucidrains": {"model": TRAINED, "ema": prefixed("ema_model.", AVERAGED) | prefixed("online_model.", TRAINED)},
    "lightning": {"state_dict": AVERAGED, "current_model_state": TRAINED},
    "nemo": {"state_dict": TRAINED, "optimizer_states": [{"opt": OPTIMIZER, "ema": tuple(PARAMETERS)}]},
}
FILES = {f"{name}.pt": saved for name, saved in LAYOUTS.items()} | {
    "improved/model000100.pt": TRAINED,
    "improved/ema_0.9999_000100.pt": AVERAGED,
    "improved/opt000100.pt": OPTIMIZER,
    "improved/adam.pt": OPTIMIZER,
    "accelerate/pytorch_model.bin": TRAINED,
    "accelerate/custom_checkpoint_0.pkl": {"decay": 0.999, "shadow_params": PARAMETERS},
    "deepspeed/global_step5/mp_rank_00_model_states.pt": {"module": TRAINED, "ema": AVERAGED},
    "deepspeed/global_step5/zero_pp_rank_0_mp_rank_00_optim_states.pt": {"optimizer_state_dict": OPTIMIZER},
}
MODEL = "--model=tests.test_weights.Generator"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("train.npy", TRAIN[:5])


def save(files):
    for name, saved in files.items():
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(saved, Path("run", name))


def load(saved, model=None, **options):
    """Which weights were said to be loaded, and the values that the model's parameters then have."""
    model = model or Generator()
    said = load_weights(model, saved, ModelOptions(**options))
    return said, {value for parameter in model.parameters() for value in parameter.flatten().tolist()}


@pytest.mark.parametrize(("ema", "rate"), [("true", 1), ("false", 0)])
def test_every_layout(ema, rate):
    save(FILES)
    status, rows = sweep(MODEL, "--ema", ema, "--num-samples=5")
    assert (status, [row["copy_rate"] for row in rows]) == (0, [rate] * (len(LAYOUTS) + 3))
    assert [row["weights"].startswith("averaged") for row in rows] == [bool(rate)] * len(rows)


@pytest.mark.parametrize(
    ("layout", "key", "value"),
    [
        ("callback", "callbacks.EMA{'decay': 0.999}.ema_state_dict", 1),
        ("callback-list", "callbacks/EMACallback/shadow_params", 1),
        ("latent-diffusion", "state_dict.model_ema", 1),
        ("stylegan", "g", 0),
        ("lightning", "current_model_state", 0),
    ],
)
def test_state_key_reaches_nested_entries(layout, key, value):
    assert load(LAYOUTS[layout], state_key=key) == (key, {value})


@pytest.mark.parametrize(
    "average",
    [
        {f"x{key}x": value for key, value in AVERAGED.items()},
        {key: value for key, value in AVERAGED.items() if key != "model.0.bias"},
        AVERAGED | {"model.0.weight": torch.ones(5, 5)},
        PARAMETERS[:-1],
        torch.cat([parameter.flatten() for parameter in PARAMETERS]),
    ],
    ids=["renamed", "incomplete", "another shape", "short list", "one vector"],
)
def test_an_average_that_does_not_fit_is_an_error(average):
    with pytest.raises(InputError, match="averaged weights in ema cannot be matched"):
        load({"model": TRAINED, "ema": average})
    assert load({"model": TRAINED, "ema": average}, ema=False) == ("trained: model", {0})


def test_it_never_guesses_among_equals():
    two_averages = {"model": TRAINED, "emas": [AVERAGED, Generator(2).state_dict()]}
    with pytest.raises(InputError, match=r"several averages: emas\.0, emas\.1"):
        load(two_averages)
    assert load(two_averages, state_key="emas.1")[1] == {2}
    with pytest.raises(InputError, match=r"several sets .* student, teacher"):
        load({"student": TRAINED, "teacher": AVERAGED})
    with pytest.raises(InputError, match="only averaged"):
        load({"ema": AVERAGED}, ema=False)


@pytest.mark.parametrize(("ema", "value"), [(True, 1), (False, 0)])
def test_a_model_that_holds_its_own_average_gets_the_chosen_weights_in_both_places(ema, value):
    def gan(trained, averaged):
        return nn.ModuleDict({"g": network(trained), "g_ema": network(averaged)})

    assert load(gan(0, 1).state_dict(), gan(5, 5), ema=ema)[1] == {value}


def test_an_average_of_one_submodule_says_so():
    def pair(first, second):
        return nn.ModuleDict({"encoder": network(first), "decoder": network(second)})

    model = pair(5, 5)
    said, _ = load({"state_dict": pair(0, 0).state_dict(), "decoder_ema": network(1).state_dict()}, model)
    assert said == "averaged: decoder_ema; trained for the rest"
    assert (model.encoder[0].bias[0], model.decoder[0].bias[0]) == (0, 1)


def test_a_codebooks_running_sums_are_no_averaged_weights():
    model = Generator(0)
    model.register_buffer("ema_cluster_size", torch.ones(3))
    assert load({"state_dict": model.state_dict()}, model) == ("as saved: state_dict", {0})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("by_lightning", [False, True])
def test_the_command_that_a_sharded_checkpoint_names_makes_it_load(by_lightning, monkeypatch):
    dcp.save({"model": AVERAGED}, checkpoint_id="run/step 5.ckpt")
    if by_lightning:
        save({"step 5.ckpt/meta.pt": {"global_step": 5}})
    status, (row,) = sweep(MODEL, "--num-samples=5")
    assert status == 2
    _python, _m, *command = shlex.split(row["error"].split(": ")[-1])
    monkeypatch.setattr(sys, "argv", command)
    runpy.run_module(command[0], run_name="__main__")
    assert [(row["step"], row["copy_rate"]) for row in sweep(MODEL, "--num-samples=5")[1]] == [(5, 1)]


def test_deepspeeds_stage_3_names_its_script():
    save({f"global_step5/zero_pp_rank_{rank}_mp_rank_00_model_states.pt": {"module": {}} for rank in "01"})
    (row,) = sweep(MODEL)[1]
    assert "python run/zero_to_fp32.py run run/global_step5.consolidated --tag global_step5" in row["error"]


def test_files_from_a_shells_pattern():
    save(FILES | {"improved/other_run_000100.pt": TRAINED})
    given = [str(path) for path in Path("run/improved").glob("*100.pt")]
    found = find_checkpoints(given, ModelOptions(model="any"), Path("out"))
    assert {Path(each.name).name: each.step for each in found} == {
        "ema_0.9999_000100.pt": 100,
        "other_run_000100.pt": 100,
    }
