"""Logs C_T and the copy rate while a Lightning model trains."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from gpucopy import distributed
from gpucopy.errors import InputError, brief
from gpucopy.hardware import exact_math
from gpucopy.memory import is_out_of_memory
from gpucopy.monitor.batches import Batch, DivergedError, NotFiniteError, join_batches
from gpucopy.monitor.core import Monitor, warn_of_notes
from gpucopy.monitor.sampling import Sampler, bind_sample
from gpucopy.randomness import seeded
from gpucopy.report.result import Report
from gpucopy.resize import resize
from gpucopy.settings import DEFAULT_BACKBONE, Settings, check_option_names, check_whole
from gpucopy.storage import check_version

FORMAT, VERSION = "gpucopy-callback", 1
TRIAL_SAMPLES = 2  # on each rank
GRID_PAIRS, GRID_SIDE = 12, 64

# Lightning comes as two packages with separate classes, and each Trainer accepts only its own kind of callback.
_PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.split(".")[0])
]
_Callback: Any = type("Callback", tuple(importlib.import_module(name).Callback for name in _PACKAGES), {})


class MemorizationCallback(_Callback):
    """Samples the model as it trains, and logs "gpucopy/copy_rate" and "gpucopy/ct".

    Args:
        sample: `sample(pl_module, n)` returns n images, or `(images, groups)` with a prompt or class for each.
            It may also be that function's import path, or the name of a method of the model that takes n.
        train: Any source that `evaluate` takes. By default, the trainer's training and validation data.
        heldout: Real images that the model does not train on. C_T needs them.
        num_samples: Samples per evaluation, over all ranks.
        backbone: As in `evaluate`.
        sample_batch_size: The most samples to ask for in one call. By default, a rank's whole share.
            It halves whenever the GPU runs out of memory.
        every_n_epochs: How often to evaluate. The first epoch or validation always does.
        every_n_steps: Count optimizer steps instead of epochs.
        report_dir: Save a full report of each evaluation below this folder.
        name: What the logged names start with. Several of these callbacks in one Trainer need one each.
        options: Those of `evaluate`, such as `value_range`.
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
        check_whole("num_samples", num_samples)
        check_whole("every_n_epochs", every_n_epochs)
        for option, value in ("sample_batch_size", sample_batch_size), ("every_n_steps", every_n_steps):
            if value is not None:
                check_whole(option, value)
        self.sample, self.train, self.heldout, self.backbone = sample, train, heldout, backbone
        self.num_samples, self.sample_batch_size, self.report_dir = num_samples, sample_batch_size, report_dir
        self.every_n_epochs, self.every_n_steps, self.name = every_n_epochs, every_n_steps, name
        self.report: Report | None = None  # the latest
        self.last_clean_step = -1
        self._sampler: Sampler | None = None  # only while a fit runs

    @property
    def state_key(self) -> str:
        return type(self).__qualname__ + ("" if self.name == "gpucopy" else f"[{self.name}]")

    def state_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "last_clean_step": self.last_clean_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, FORMAT, VERSION, "the checkpoint")
        self.last_clean_step = state_dict["last_clean_step"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._evaluated_at: tuple[int, int] | None = None  # epoch and step
        self._previous_step = trainer.global_step
        # The loggers' axis. With two optimizers, as in a GAN, global_step runs twice as fast.
        self._logged_step = trainer.fit_loop.epoch_loop._batches_that_stepped
        if self.report_dir:
            Path(self.report_dir).mkdir(parents=True, exist_ok=True)

        monitor = self._make_monitor(trainer, pl_module)
        with distributed.together():
            trial = self._draw_trial(monitor, trainer, pl_module)  # first, as the real data may take long
            reference = monitor.prepare()
            if trial:
                trial_samples, _ = join_batches(trial)
                reference.embed(trial_samples)  # checks that they can be compared with the real data
        self._sampler = Sampler(monitor, self.sample_batch_size)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        # The weights are about to change, and a checkpoint must not credit the new ones with a clean evaluation.
        trainer.callback_metrics[f"{self.name}/clean_step"] = torch.tensor(-1.0, dtype=torch.float64)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        previous_step, step = self._previous_step, trainer.global_step
        self._previous_step = step
        if step != previous_step:  # not so while gradients accumulate
            self._logged_step += 1
        if self.every_n_steps and step // self.every_n_steps > previous_step // self.every_n_steps:
            with _averaged_weights(trainer, pl_module):
                self._evaluate(trainer, pl_module)

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        # Only a batch hook sees averaged weights whatever the callbacks' order.
        if self._sampler and not trainer.sanity_checking and self._is_due(trainer, trainer.is_last_batch):
            self._evaluate(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._is_due(trainer, epoch_is_over=True):
            with _averaged_weights(trainer, pl_module):
                self._evaluate(trainer, pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._sampler = None  # frees the GPU's memory

    def _make_monitor(self, trainer: Any, pl_module: Any) -> Monitor:
        train, heldout = self.train, self.heldout
        if train is None:
            train = _one_loader(trainer.train_dataloader, "train")
            heldout = _validation_loader(trainer) if heldout is None else heldout
        model_device = str(pl_module.device) if pl_module.device.type == "cuda" else "cpu"
        settings = dataclasses.replace(
            self.settings,
            device=self.settings.device or model_device,
            audit_train=self.settings.audit_train if self.report_dir else False,  # only a saved report shows it
        )
        return Monitor(train, heldout, self.backbone, settings)

    def _draw_trial(self, monitor: Monitor, trainer: Any, pl_module: Any) -> list[Batch]:
        """A few samples, so that a wrong shape or value range is an error before the first step."""
        # NaN is the untrained model's fault, not the set-up's. So is overshoot, if the user did state a range.
        tolerated = NotFiniteError if monitor.reading.value_range == (0, 1) else DivergedError
        sampler = Sampler(monitor, self.sample_batch_size, strict=True)
        try:
            return self._draw(sampler, TRIAL_SAMPLES * distributed.size(), trainer, pl_module)
        except tolerated:
            return []

    def _draw(self, sampler: Sampler, count: int, trainer: Any, pl_module: Any) -> list[Batch]:
        sample = bind_sample(self.sample, pl_module)

        def draw(numbers: range) -> Any:
            with trainer.precision_plugin.forward_context():
                return _with_whole_parameters(trainer.strategy.model, pl_module, lambda: sample(len(numbers)))

        return sampler.draw(pl_module, draw, count)

    def _is_due(self, trainer: Any, epoch_is_over: bool) -> bool:
        if self._evaluated_at is None:  # EarlyStopping and ModelCheckpoint would raise if they found no value
            return True
        if self.every_n_steps or not epoch_is_over:
            return False
        is_scheduled = (trainer.current_epoch + 1) % self.every_n_epochs == 0
        return is_scheduled and self._evaluated_at != (trainer.current_epoch, trainer.global_step)

    def _evaluate(self, trainer: Any, pl_module: Any) -> None:
        assert self._sampler
        monitor, step = self._sampler.monitor, trainer.global_step
        self._evaluated_at = trainer.current_epoch, step
        try:
            with distributed.together():
                batches = self._draw(self._sampler, self.num_samples, trainer, pl_module)
                self.report = monitor.evaluate(batches, f"{type(pl_module).__name__} at step {step}")
        except Exception as error:
            # One of several ranks that ran out of memory may have left the others waiting, so it cannot go on.
            is_survivable = isinstance(error, DivergedError) or (is_out_of_memory(error) and trainer.world_size == 1)
            if not is_survivable:
                raise
            self._sampler.batch_size = self.sample_batch_size  # or one bad moment would leave it at a single image
            warnings.warn(f"gpucopy logs NaN at step {step}: {brief(error)}", stacklevel=2)
            self.report = None

        is_clean = self.report is not None and not self.report.copies and not self.report.problems
        if is_clean:
            self.last_clean_step = step
        self._log(trainer, monitor.figures(self.report) | {"clean_step": step if is_clean else -1})
        if self.report and trainer.is_global_zero:
            self._show(trainer, self.report)

    def _log(self, trainer: Any, figures: dict[str, float]) -> None:
        """Not through `pl_module.log`, which would average over the epoch or wait for log_every_n_steps."""
        metrics = {f"{self.name}/{name}": value for name, value in figures.items()}
        for name, value in metrics.items():
            trainer.callback_metrics[name] = torch.tensor(value, dtype=torch.float64)
        for logger in trainer.loggers:
            logger.log_metrics(metrics | {"epoch": trainer.current_epoch}, step=self._logged_step)

    def _show(self, trainer: Any, report: Report) -> None:
        warn_of_notes(report)
        if self.report_dir:
            report.save(Path(self.report_dir, f"step-{trainer.global_step}"))
        if report.is_private or any(report.images[role].thumbnails is None for role in ("generated", "train")):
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
    pairs = report.closest[:GRID_PAIRS]
    samples = [report.images["generated"].picture(pair.index) for pair in pairs]
    sources = [report.images["train"].picture(pair.source) for pair in pairs]
    rows = []
    for pictures in samples, sources:
        tiles = [resize(picture[None], GRID_SIDE, GRID_SIDE)[0] for picture in pictures if picture is not None]
        rows.append(torch.cat(tiles, dim=2))
    return torch.cat(rows, dim=1)


def _with_whole_parameters(wrapper: Any, pl_module: Any, work: Callable[[], Any]) -> Any:
    """FSDP's first version gathers the parameters only inside its wrapper's forward, so `work` is run from there."""
    if not _is_a(wrapper, "FullyShardedDataParallel"):
        return work()

    def forward() -> Any:
        del pl_module.forward  # `work` may call the real one
        return work()

    pl_module.forward = forward
    return wrapper()


def _is_a(value: Any, class_name: str) -> bool:
    """By name, which holds for both Lightning packages, and for builds of torch that lack the class."""
    return any(kind.__name__ == class_name for kind in type(value).mro())


@contextlib.contextmanager
def _averaged_weights(trainer: Any, pl_module: Any) -> Iterator[None]:
    """Outside validation, have Lightning's WeightAveraging swap its weights in and out as it does for validation."""
    averagers = [callback for callback in trainer.callbacks if _is_a(callback, "WeightAveraging")]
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
