"""`Monitor` holds the real data, embeds samples batch by batch, and evaluates what all the ranks have drawn."""

import dataclasses
import math
import warnings
from typing import Any, Self

from torch import Tensor, nn

from gpucopy import distributed
from gpucopy.backbones.embedder import Embedder
from gpucopy.embedding.embedded import Draw, Embedded
from gpucopy.embedding.opening import open_role
from gpucopy.embedding.pipeline import embed_reader, make_embedder
from gpucopy.evaluation.reference import Reference
from gpucopy.monitor.batches import Batch, Group, join_batches, make_previews
from gpucopy.monitor.real_data import Opened, whole_set
from gpucopy.report.result import Report
from gpucopy.settings import Settings
from gpucopy.sources.decode import Raw
from gpucopy.sources.values import Reading


class Monitor:
    """Inside `distributed.together()`, every rank must call `prepare` and `evaluate`. `embed` is each rank's own."""

    def __init__(self, train: Any, heldout: Any, backbone: str | nn.Module, settings: Settings) -> None:
        self.settings = settings
        self.reading = Reading("generated", settings.range_of("generated"))
        self._real_data = {"train": train, "heldout": heldout}
        self._backbone = backbone
        self._reference: Reference | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a metric, or of a model that holds one, shares the real data."""
        return self

    def prepare(self) -> Reference:
        """Embed and check the real data, the first time that this is called."""
        if self._reference is None:
            roles = {
                role: whole_set(given, role, self.settings, lambda opened: self._embed(opened, self.settings))
                for role, given in self._real_data.items()
            }
            reference = Reference(**roles, backbone=self._backbone, **vars(self.settings))
            reference.prepare()
            distributed.wait_for_all()  # here, and not in the trainer's next collective, which would time out
            self._reference = reference
        return self._reference

    def embed(self, raws: list[Raw], groups: list[Group], draws: list[Draw]) -> Batch:
        """`raws` come from `read_images`."""
        settings = dataclasses.replace(self.settings, progress=False, skip_corrupt=False)
        is_one_tensor = len(raws) == 1 and isinstance(raws[0], Tensor)
        with distributed.together(False):
            opened = open_role(raws[0] if is_one_tensor else iter(raws), "generated", settings)
            return Batch(self._embed(opened, settings), make_previews(raws), groups, draws)

    def evaluate(self, own_batches: list[Batch], origin: str | None = None) -> Report:
        """`origin` is what the report calls the samples."""
        reference = self.prepare()
        samples, groups = join_batches(own_batches)
        return reference.evaluate(samples, groups, origin)

    def figures(self, report: Report | None) -> dict[str, float]:
        """What to log. A figure that is missing this time is NaN, so that whatever watches it still finds it."""
        has_heldout = self._real_data["heldout"] is not None
        always = ["copy_rate", "ct", "modified_ct"] if has_heldout else ["copy_rate"]
        return dict.fromkeys(always, math.nan) | (report.metrics() if report else {})

    def _embed(self, opened: Opened, settings: Settings) -> Embedded:
        return opened if isinstance(opened, Embedded) else embed_reader(opened, self._embedder(), settings)

    def _embedder(self) -> Embedder:
        """Built once, whether the samples or the real data need it first."""
        if self._reference:
            return self._reference.embedder
        self._backbone = make_embedder(self._backbone, self.settings)
        return self._backbone


def warn_of_notes(report: Report) -> None:
    for note in *report.problems, *report.notes:
        warnings.warn(note, stacklevel=3)
