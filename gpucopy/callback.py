"""Logs C_T and the copy rate while a Lightning model trains."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from gpucopy import distributed
from gpucopy.errors import InputError
from gpucopy.evaluation.reference import Reference
from gpucopy.evaluation.sampling import DivergedError, NotFiniteError, Sampler, resolve_sample
from gpucopy.hardware import exact_math
from gpucopy.randomness import seeded
from gpucopy.report.result import Report
from gpucopy.resize import resize
from gpucopy.settings import DEFAULT_BACKBONE, Settings, check_option_names, check_whole
from gpucopy.sources.decode import Reading
from gpucopy.stats.ct import MIN_SAMPLES
from gpucopy.storage import check_version

FORMAT, VERSION = "gpucopy-callback", 1
GRID_PAIRS, GRID_SIDE = 12, 64

# The two packages are separate class trees, and each Trainer accepts only its own.
_PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.split(".")[0])
]
_Callback: Any = type("Callback", tuple(importlib.import_module(name).Callback for name in _PACKAGES), {})


class MemorizationCallback(_Callback):
    """Samples the model as it trains, and logs "gpucopy/copy_rate" and "gpucopy/ct".

    Args:
        sample: `sample(pl_module, n)` returns n images. Or its import path, or the name of a method that takes n.
        train: Any source that `evaluate` takes. By default, the trainer's training and validation data.
        heldout: Real images that the model does not train on. C_T needs them.
        num_samples: Samples per evaluation, over all ranks.
        backbone: As in `evaluate`.
        sample_batch_size: The most samples to ask for in one call. By default, a rank's whole share.
        every_n_epochs: How often to evaluate. The first epoch or validation always does.
        every_n_steps: Count optimizer steps instead of epochs.
        report_dir: Save a full report of each evaluation below this folder.
        name: What the logged names start with. Several of these callbacks in one Trainer need one each.
    """

    def __init__(
        self,
        sample: str | Callable[..., Any],
        *,
        train: Any = None,
        heldout: Any = None,
        num_samples: int = 2000,
        backbone: str | nn.Module = DEFAULT_BACKBONE,
        sample_batch_size: int | None = None,
        every_n_epochs: int = 1,
        every_n_steps: int | None = None,
        report_dir: str | Path | None = None,
        name: str = "gpucopy",
        **options: Any,
    ) -> None:
        check_option_names(options, also=inspect.signature(MemorizationCallback.__init__).parameters)
        self.settings = Settings(**options)
        check_whole("num_samples", num_samples, MIN_SAMPLES)
        check_whole("every_n_epochs", every_n_epochs)
        for option, value in ("sample_batch_size", sample_batch_size), ("every_n_steps", every_n_steps):
            if value is not None:
                check_whole(option, value)
        self.sample, self.train, self.heldout, self.backbone = sample, train, heldout, backbone
        self.num_samples, self.sample_batch_size, self.report_dir = num_samples, sample_batch_size, report_dir
        self.every_n_epochs, self.every_n_steps, self.name = every_n_epochs, every_n_steps, name
        self.report: Report | None = None  # the latest
        self.last_clean_step = -1
        self._reference: Reference | None = None

    @property
    def state_key(self) -> str:
        return type(self).__qualname__ + ("" if self.name == "gpucopy" else f"[{self.name}]")

    def state_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "last_clean_step": self.last_clean_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, FORMAT, VERSION, "the checkpoint")
        self.last_clean_step = state_dict["last_clean_step"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._evaluated: tuple[int, int] | None = None  # epoch and step
        self._previous_step = trainer.global_step
        # The loggers' axis. With two optimizers, as in a GAN, global_step runs twice as fast.
        self._logged_step = trainer.fit_loop.epoch_loop._batches_that_stepped
        reading = Reading("generated", self.settings.range_of("generated"))
        sample, autocast = resolve_sample(self.sample, pl_module), trainer.precision_plugin.forward_context
        self._sampler = Sampler(sample, reading, self.settings.seed, self.sample_batch_size, autocast)
        trial = []
        # NaN is the model's fault, not the set-up's. So is overshoot, if the user did state a range.
        with contextlib.suppress(NotFiniteError if reading.value_range == (0, 1) else DivergedError):
            trial = list(self._sampler.batches(pl_module, range(2), strict=True))
        if self.report_dir:
            Path(self.report_dir).mkdir(parents=True, exist_ok=True)

        train, heldout = self.train, self.heldout
        if train is None:
            train = _one_loader(trainer.train_dataloader, "train")
            heldout = _validation_loader(trainer) if heldout is None else heldout
        settings = dataclasses.replace(
            self.settings,
            device=self.settings.device or (str(pl_module.device) if pl_module.device.type == "cuda" else "cpu"),
            audit_train=self.settings.audit_train if self.report_dir else False,
        )
        with distributed.together():
            self._reference = Reference(train=train, heldout=heldout, backbone=self.backbone, **vars(settings))
            self._reference.prepare()
        self._reference.quieten()
        if trial:
            self._reference.embed(iter(trial), minimum=1)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        # The weights are about to change, and a checkpoint must not credit the new ones with a clean evaluation.
        trainer.callback_metrics[f"{self.name}/clean_step"] = torch.tensor(-1.0, dtype=torch.float64)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        previous, self._previous_step = self._previous_step, trainer.global_step
        self._logged_step += trainer.global_step != previous
        if self.every_n_steps and trainer.global_step // self.every_n_steps > previous // self.every_n_steps:
            with _averaged_weights(trainer, pl_module):
                self._evaluate(trainer, pl_module)

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        # Only a batch hook sees averaged weights whatever the callbacks' order.
        if self._reference and not trainer.sanity_checking and self._is_due(trainer, trainer.is_last_batch):
            self._evaluate(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._is_due(trainer, epoch_is_over=True):
            with _averaged_weights(trainer, pl_module):
                self._evaluate(trainer, pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._reference = None  # frees the GPU's memory

    def _is_due(self, trainer: Any, epoch_is_over: bool) -> bool:
        if self._evaluated is None:  # a monitor would raise if it found no value
            return True
        on_schedule = not self.every_n_steps and (trainer.current_epoch + 1) % self.every_n_epochs == 0
        return on_schedule and epoch_is_over and self._evaluated != (trainer.current_epoch, trainer.global_step)

    def _evaluate(self, trainer: Any, pl_module: Any) -> None:
        assert self._reference
        self._evaluated = trainer.current_epoch, trainer.global_step
        values = dict.fromkeys(
            ["copy_rate", "ct", "modified_ct"] if self._reference.heldout else ["copy_rate"], math.nan
        )
        try:
            with distributed.together():
                report = self._reference.evaluate(self._sampler.embed(pl_module, self.num_samples, self._reference))
        except DivergedError as error:
            warnings.warn(f"gpucopy logs NaN at step {trainer.global_step}: {error}", stacklevel=2)
            self.report = None
        else:
            self.report = report
            values |= {name: value for name in values if (value := getattr(report, name)) is not None}
            values |= report.quality or {}
            if not report.copies:
                self.last_clean_step = trainer.global_step
            if trainer.is_global_zero:
                self._show(trainer, report)
        values["clean_step"] = trainer.global_step if self.report and not self.report.copies else -1
        metrics = {f"{self.name}/{name}": x for name, x in values.items()}
        # Not through pl_module.log, which would average over the epoch or wait for log_every_n_steps.
        trainer.callback_metrics.update({name: torch.tensor(x, dtype=torch.float64) for name, x in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics | {"epoch": trainer.current_epoch}, step=self._logged_step)

    def _show(self, trainer: Any, report: Report) -> None:
        for note in report.notes:
            warnings.warn(note, stacklevel=2)
        if self.report_dir:
            report.save(Path(self.report_dir, f"step-{trainer.global_step}"))
        if any(report.images[role].thumbnails is None for role in ("generated", "train")):
            return
        grid = functools.cache(lambda: closest_pairs_grid(report))
        for logger in trainer.loggers:
            if hasattr(logger, "log_image"):  # Weights & Biases
                logger.log_image(f"{self.name}/closest", [grid().permute(1, 2, 0).numpy()], step=self._logged_step)
            elif hasattr(getattr(logger, "experiment", None), "add_image"):  # TensorBoard
                logger.experiment.add_image(f"{self.name}/closest", grid(), self._logged_step)


@exact_math()
def closest_pairs_grid(report: Report) -> Tensor:
    """uint8 (3, h, w): samples in the top row, each above its nearest training image."""
    rows = []
    for role, end in ("generated", "index"), ("train", "source"):
        pictures = [report.images[role].picture(getattr(pair, end)) for pair in report.closest[:GRID_PAIRS]]
        rows.append(
            torch.cat([resize(each[None], GRID_SIDE, GRID_SIDE)[0] for each in pictures if each is not None], 2)
        )
    return torch.cat(rows, 1)


@contextlib.contextmanager
def _averaged_weights(trainer: Any, pl_module: Any) -> Iterator[None]:
    """Outside validation, have Lightning's WeightAveraging swap its weights in and out as it does for validation."""
    averagers = [each for each in trainer.callbacks if any(c.__name__ == "WeightAveraging" for c in type(each).mro())]
    with contextlib.ExitStack() as stack:
        for averager in averagers:
            averager.on_validation_epoch_start(trainer, pl_module)
            stack.callback(averager.on_validation_epoch_end, trainer, pl_module)
        yield


def _validation_loader(trainer: Any) -> DataLoader | None:
    if not trainer.enable_validation:
        return None
    with seeded(0):  # Lightning may not have asked for it yet
        loaders = trainer.val_dataloaders or trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader()
    return _one_loader(loaders, "heldout")


def _one_loader(loaders: Any, role: str) -> DataLoader:
    loader = loaders[0] if isinstance(loaders, list | tuple) and len(loaders) == 1 else loaders
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        raise InputError(
            f"the trainer's data is not one DataLoader over an indexable Dataset, so each image cannot be read "
            f"once. Give MemorizationCallback its own {role}=..."
        )
    return loader
