"""The copy rate and C_T as a torchmetrics `Metric`, for Accelerate and for plain training loops."""

import dataclasses
import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from gpucopy import distributed
from gpucopy.errors import InputError
from gpucopy.monitor.batches import Batch, DivergedError, NotFiniteError, check_groups, read_images
from gpucopy.monitor.core import Monitor, warn_of_notes
from gpucopy.report.result import Report
from gpucopy.settings import DEFAULT_BACKBONE, Settings
from gpucopy.sources.decode import count_of


class MemorizationMetric(Metric):
    """How much of what a model has drawn copies its training images.

    Give each batch of samples to `update`, read the figures from `compute`, and `reset` before the next round.
    With several processes, each updates with its own samples, and all must call `prepare` and `compute`.

    Args:
        train: The training images, in any form that `evaluate` takes. Each process may have its own part.
        heldout: Real images that the model does not train on. C_T needs them.
        backbone: As in `evaluate`, and so are the further `options`.
        sync_on_compute: False makes this process work alone, for a loop in which only one draws samples.
        process_group: The processes that share the work; by default all.

    >>> train, fresh = torch.rand(2, 200, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    >>> metric = MemorizationMetric(train=train, backbone="pixels")
    >>> metric.update(train[:25])
    >>> metric.update(fresh[:75])
    >>> metric.compute()["copy_rate"].item()
    0.25
    """

    is_differentiable = False

    def __init__(
        self,
        *,
        train: Any,
        heldout: Any = None,
        backbone: str | nn.Module = DEFAULT_BACKBONE,
        sync_on_compute: bool = True,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        # The samples are gathered by `Monitor`, as torchmetrics gathers only tensors. A cached result would let
        # one rank skip a `compute` that the others wait in.
        super().__init__(sync_on_compute=False, compute_with_cache=False, process_group=process_group)
        self.report: Report | None = None  # of the latest `compute`
        self._shares_work = sync_on_compute
        self._monitor = Monitor(train, heldout, backbone, _settings(options))
        self._batches: list[Batch] = []
        self._divergence: str | None = None
        self._range_is_known = "value_range" in options

    def prepare(self) -> None:
        """Embed and check the real images now. Otherwise the first `compute` does it."""
        with self._together():
            self._monitor.prepare()

    def update(self, images: Any, groups: Any = None) -> None:
        """Add a batch: a tensor, an array or a list of PIL images, and perhaps a prompt or class for each."""
        if getattr(images, "ndim", 0) == 3 and len(images) == 3:
            raise InputError("update takes a batch. Give one colour image as (1, 3, h, w), or three as (3, 1, h, w).")
        try:
            raws = read_images(images, self._monitor.reading)
        except DivergedError as error:
            if not (self._range_is_known or isinstance(error, NotFiniteError)):
                raise  # more likely a missing value_range than a diverged model
            self._divergence = str(error)
            return
        self._range_is_known = True
        own_groups = [] if groups is None else check_groups(groups, count_of(raws))
        self._batches.append(self._monitor.embed(raws, own_groups, draws=[]))

    def compute(self) -> dict[str, Tensor]:
        """The figures of `Report.metrics()`, over all samples since the last `reset`. NaN if the model diverged."""
        return self._evaluate(self._batches)

    def forward(self, images: Any, groups: Any = None) -> dict[str, Tensor]:
        """As with any torchmetrics metric: add a batch, and return the figures of that batch alone."""
        earlier = len(self._batches)
        self.update(images, groups)
        return self._evaluate(self._batches[earlier:])

    def reset(self) -> None:
        """Forget the samples. The real images stay prepared."""
        super().reset()
        self._batches = []
        self._divergence = None

    def _evaluate(self, batches: list[Batch]) -> dict[str, Tensor]:
        with self._together():
            divergences = [reason for reason in distributed.gather_objects(self._divergence) if reason]
            self.report = None if divergences else self._monitor.evaluate(batches)
            if divergences:
                warnings.warn(f"gpucopy's figures are NaN: {divergences[0]}", stacklevel=2)
            if self.report and distributed.rank() == 0:
                warn_of_notes(self.report)
        figures = self._monitor.figures(self.report)
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}

    def _together(self) -> AbstractContextManager[None]:
        return distributed.together(self._shares_work, self.process_group)


def _settings(options: dict[str, Any]) -> Settings:
    """Looking for duplicates within the training set changes no figure, so it is done only on request."""
    settings = Settings.from_options(options)
    return dataclasses.replace(settings, audit_train=bool(settings.audit_train))
