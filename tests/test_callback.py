import csv
import gc
import math
import sys

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, WeightAveraging
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn

import gpucopy
from gpucopy.errors import InputError
from tests import toy
from tests.toy import TRAIN, Toy, ValidatingToy

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")
RATE = "gpucopy/copy_rate"
SMALL = {"num_samples": 100, "backbone": nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten())}


def watch(sample=toy.sample, **options):
    return gpucopy.MemorizationCallback(sample, **SMALL | options)


@pytest.fixture
def fit(tmp_path, device):
    """Trains, and returns the trainer and the copy rate as it stood after each epoch."""

    def run(model, *callbacks, epochs=2, resume=None, package=pl, **options):
        rates = []
        note = package.callbacks.LambdaCallback(
            on_train_epoch_end=lambda t, _: rates.append(t.callback_metrics.get(RATE))
        )
        quiet = {
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "default_root_dir": tmp_path,
        }
        trainer = package.Trainer(
            accelerator=device.type, devices=1, max_epochs=epochs, callbacks=[*callbacks, note], **quiet | options
        )
        trainer.fit(model, ckpt_path=resume)
        return trainer, [None if rate is None else float(rate) for rate in rates]

    return run


@pytest.mark.parametrize("kind", [Toy, ValidatingToy])
def test_stops_when_copying_starts_and_keeps_the_last_clean_checkpoint(kind, fit):
    stop = EarlyStopping(RATE, divergence_threshold=0.01, patience=10**9)
    keep = ModelCheckpoint(monitor="gpucopy/clean_step", mode="max")
    trainer, rates = fit(kind(-0.6, 0.03), stop, keep, watch(), epochs=9)
    assert rates == [0, 0, 0.3]
    assert torch.load(keep.best_model_path, weights_only=True)["global_step"] == 20
    assert ("gpucopy/ct" in trainer.callback_metrics) == (kind is ValidatingToy)


@pytest.mark.parametrize(
    ("options", "trainer_options", "steps"),
    [
        ({"every_n_epochs": 2}, {}, [10, 20, 40]),
        ({"every_n_steps": 15}, {}, [10, 15, 30]),
        ({"every_n_steps": 8}, {"accumulate_grad_batches": 2}, [5, 8, 16]),
        ({}, {"val_check_interval": 0.5}, [5, 10, 20, 30, 40]),
        ({}, {"check_val_every_n_epoch": 3, "num_sanity_val_steps": 0}, [10, 20, 30, 40]),
    ],
)
def test_schedule(options, trainer_options, steps, fit, tmp_path):
    fit(
        ValidatingToy(),
        watch(**options),
        epochs=4,
        **trainer_options | {"logger": pl.loggers.CSVLogger(tmp_path, "log")},
    )
    header, *rows = (line.split(",") for line in next(tmp_path.glob("log/*/metrics.csv")).read_text().splitlines())
    assert [int(row[header.index("step")]) for row in rows] == steps


class TwoOptimizers(Toy):
    def configure_optimizers(self):
        self.automatic_optimization = False
        return [torch.optim.SGD(self.parameters(), 0.0) for _ in range(2)]

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.step()


def test_two_callbacks_log_by_the_loggers_steps_under_two_optimizers(fit, tmp_path):
    clean = watch(lambda model, count: toy.FRESH[:count], name="ema")
    trainer, _ = fit(TwoOptimizers(0.3), watch(), clean, logger=pl.loggers.CSVLogger(tmp_path, "log"))
    rows = list(csv.DictReader(next(tmp_path.glob("log/*/metrics.csv")).read_text().splitlines()))
    for name, rate in (RATE, "0.3"), ("ema/copy_rate", "0.0"):
        assert [(row["step"], row[name]) for row in rows if row[name]] == [("10", rate), ("20", rate)]
    assert clean.last_clean_step == trainer.global_step == 40


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_bit_identical_and_checkpoints_stay_clean(precision, fit):
    saved = []
    for callbacks in [], [watch(every_n_steps=7)]:
        pl.seed_everything(0)
        trainer, _ = fit(ValidatingToy(0.2, 0.01), *callbacks, precision=precision)
        saved.append(torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True))
    assert saved[0]["state_dict"].keys() == saved[1]["state_dict"].keys()
    assert all(torch.equal(tensor, saved[1]["state_dict"][name]) for name, tensor in saved[0]["state_dict"].items())
    assert saved[1]["callbacks"]["MemorizationCallback"] == {
        "format": "gpucopy-callback",
        "version": 1,
        "last_clean_step": -1,
    }


def test_same_noise_each_epoch_and_flat_memory(fit):
    callback, values, tensors = watch(), [], []

    def note(trainer, _):
        values.append(float(trainer.callback_metrics["gpucopy/ct"]))
        if trainer.current_epoch in (2, 9):
            gc.collect()
            tensors.append(sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor))

    fit(ValidatingToy(0.3), callback, LambdaCallback(on_train_epoch_end=note), epochs=10, limit_train_batches=1)
    assert len(set(values)) == 1
    assert tensors[1] - tensors[0] < 1000  # this test's own notes


@pytest.mark.parametrize("kind", [Toy, ValidatingToy])
@pytest.mark.parametrize("order", [1, -1])
def test_samples_the_averaged_weights(kind, order, fit):
    # The share is 0.04, 0.08, … 0.4 over the ten steps.
    assert fit(kind(0.0, 0.04), *[WeightAveraging(use_buffers=False), watch()][::order], epochs=1)[1] == [0.22]


@pytest.mark.parametrize(
    "pack", [list, lambda images: list(images.split(30)), lambda images: (images, images[:, 0, 0, 0])]
)
def test_samples_as_a_list_in_chunks_or_with_labels(pack, fit):
    assert fit(Toy(0.3), watch(lambda model, n: pack(model.sample(n))), epochs=1)[1] == [0.3]


def test_a_clean_evaluation_is_not_credited_to_later_weights(fit):
    keep = ModelCheckpoint(monitor="gpucopy/clean_step", mode="max")
    assert fit(ValidatingToy(-0.9, 0.03), keep, watch(), epochs=4, check_val_every_n_epoch=2)[1] == [0, 0, 0, 0.3]
    assert torch.load(keep.best_model_path, weights_only=True)["global_step"] == 20


def test_resumes(fit):
    trainer, _ = fit(Toy(-0.3, 0.03), watch())
    callback = watch(every_n_epochs=5)
    _, rates = fit(Toy(-0.3, 0.03), callback, epochs=3, resume=trainer.checkpoint_callback.best_model_path)
    assert (rates, callback.last_clean_step) == ([0.6], 10)


def test_other_lightning_package(fit):
    lightning = pytest.importorskip("lightning.pytorch")

    class Other(toy.Validating, toy.Copying, lightning.LightningModule):
        pass

    assert fit(Other(0.3), watch("sample"), package=lightning)[1] == [0.3, 0.3]


def test_tensorboard_grid_and_saved_report(fit, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger, callback = TensorBoardLogger(tmp_path), watch(report_dir=tmp_path, quality=True, sample_batch_size=50)
    fit(ValidatingToy(0.4), callback, epochs=1, logger=logger)
    events = EventAccumulator(logger.log_dir).Reload()
    assert events.Scalars(RATE)[0].value == pytest.approx(0.4)
    assert events.Scalars("gpucopy/frechet_distance")[0].value > 0
    assert (events.Images("gpucopy/closest")[0].width, events.Images("gpucopy/closest")[0].height) == (768, 128)
    assert gpucopy.Report.load(tmp_path / "step-10") == callback.report


@pytest.mark.parametrize("damage", [torch.nan, 1e6])
def test_a_diverged_model_does_not_end_the_run(damage, fit):
    with pytest.warns(UserWarning, match="logs NaN at step 10"):
        _, rates = fit(Toy(0.3), watch(lambda model, n: model.sample(n) * (damage if model.global_step == 10 else 1)))
    assert math.isnan(rates[0])
    assert rates[1] == 0.3


def test_running_out_of_memory_does_not_end_the_run(fit):
    def sample(model, count):
        if model.global_step == 10 or count > 50:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return TRAIN[torch.randperm(len(TRAIN))[:count]]

    with pytest.warns(UserWarning, match="logs NaN at step 10: CUDA out of memory"):
        _, rates = fit(Toy(), watch(sample))
    assert rates == pytest.approx([math.nan, 1], nan_ok=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": lambda model, n: model.sample(n) * 2 - 1}, "outside value_range"),
        ({"sample": lambda model, n: model.sample(4)}, "asked for 2 images and returned 4"),
        ({"sample": lambda model, n: torch.zeros(n, 7)}, "dimensions differ"),
        ({"sample": lambda model, n: [model.sample(n)] * 10}, "asked for 2 images and returned 20"),
        ({"sample": "generate"}, "neither a method"),
        ({"train": TRAIN, "heldout": TRAIN}, "same data"),
        ({"heldout": "missing"}, "no file or folder"),
        ({"num_sample": 5}, "Did you mean 'num_samples'"),
    ],
)
def test_a_wrong_set_up_fails_before_the_first_step(options, message, fit):
    model = Toy(0.0, 0.1)
    with pytest.raises(InputError, match=message):
        fit(model, watch(**options))
    assert model.share == 0


def test_from_lightning_cli_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    (tmp_path / "config.yaml").write_text(f"""
model: {{share: 0.3}}
trainer:
  max_epochs: 1
  default_root_dir: {tmp_path}
  callbacks:
    - class_path: gpucopy.MemorizationCallback
      init_args: {{sample: tests.toy.sample, num_samples: 100, backbone: pixels, value_range: [0, 1], seed: 2}}
""")
    cli = LightningCLI(Toy, args=["fit", "--config", str(tmp_path / "config.yaml")])
    assert cli.trainer.callback_metrics[RATE] == 0.3


@pytest.mark.parametrize("pack", [lambda *pair: pair, lambda images, groups: {"images": images, "groups": groups}])
def test_a_sampler_may_return_groups(pack, fit):
    def sample(model, count):
        classes = torch.arange(count) % 2
        return pack(torch.where(classes[:, None, None, None] == 1, TRAIN[:count], toy.FRESH[:count]), classes)

    callback = watch(sample, sample_batch_size=30)
    fit(Toy(), callback, epochs=1)
    assert {label: group.rate for label, group in callback.report.groups.items()} == {0: 0, 1: 1}


def test_blank_samples_are_not_a_clean_step(fit):
    callback = watch(lambda model, count: torch.zeros(count, 3, 32, 32))
    with pytest.warns(UserWarning, match="blank"):
        fit(Toy(), callback, epochs=1)
    assert callback.last_clean_step == -1
