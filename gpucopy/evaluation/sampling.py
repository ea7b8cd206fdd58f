"""Draws and embeds a model's samples: with the same noise every time, and leaving the model as it was."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpucopy import distributed
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.opening import open_role
from gpucopy.embedding.pipeline import embed_reader
from gpucopy.errors import InputError, import_named
from gpucopy.evaluation.reference import Reference
from gpucopy.randomness import seeded
from gpucopy.sources.decode import Raw, Reading, check_fills, to_uint8
from gpucopy.sources.objects import count_of, unpack_all
from gpucopy.sources.reader import spans

OVERSHOOT, STRAY_SHARE = 0.1, 0.05  # up to this share of values may pass the range by more than that part of it


class DivergedError(InputError):
    """The samples are not images."""


class NotFiniteError(DivergedError):
    pass


def resolve_sample(sample: Callable[..., Any] | str, model: Any) -> Callable[..., Any]:
    """A function of (model, n) from itself, its import path, or the name of the model's method that takes n."""
    if callable(sample):
        return sample
    if "." in sample or ":" in sample:
        return import_named(sample, "sample")
    if not callable(getattr(model, sample, None)):
        raise InputError(f"sample={sample!r} is neither a method of {type(model).__name__} nor an import path")
    return lambda model, count, **arguments: getattr(model, sample)(count, **arguments)


@dataclass(frozen=True)
class Sampler:
    sample: Callable[[Any, int], Any]
    reading: Reading
    seed: int
    batch_size: int | None = None
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # such as the trainer's autocast

    def batches(self, model: Any, share: range, strict: bool = False) -> Iterator[Raw]:
        """The samples numbered in `share`, as uint8. `strict` also refuses floats that hardly fill their range."""
        for span in spans(share, self.batch_size or len(share)):
            # Hashed, so that this noise is not what training drew under the same seed.
            seed = int(np.random.SeedSequence([self.seed, span.start]).generate_state(1)[0])
            with seeded(seed), torch.no_grad(), _evaluating(model), self.context():
                try:
                    raws = unpack_all(self.sample(model, len(span)), "sample")
                except TypeError as error:
                    error.add_note("gpucopy calls sample(model, n). For a method that takes only n, give its name.")
                    raise
            if count_of(raws) != len(span):
                raise InputError(f"sample was asked for {len(span)} images and returned {count_of(raws)}")
            yield from (self._as_image(raw, strict) if isinstance(raw, Tensor) else raw for raw in raws)

    def _as_image(self, values: Tensor, strict: bool) -> Tensor:
        if values.is_floating_point() and not values.isfinite().all():
            raise NotFiniteError("the samples have NaN or infinite values")
        if values.ndim == 2:
            return values
        if values.is_floating_point():
            low, high = self.reading.value_range
            strays = (values < low - OVERSHOOT * (high - low)) | (values > high + OVERSHOOT * (high - low))
            if strays.float().mean() > STRAY_SHARE:
                raise DivergedError(
                    f"the samples run from {values.min():.3g} to {values.max():.3g}, well outside value_range "
                    f"({low:g}, {high:g}). State the true range, and clamp the samples to it."
                )
            if strict:
                check_fills(float(values.min()), float(values.max()), self.reading)
            values = values.clamp(low, high)
        return to_uint8(values, self.reading)

    def embed(self, model: Any, count: int, reference: Reference, strict: bool = False) -> Embedded:
        """Each rank draws its own share, and all get the whole. If one rank fails, all raise."""
        share = range(count)[distributed.share(count)]
        with distributed.failing_together():
            mine = self._embed_alone(self.batches(model, share, strict), reference) if share else None
        if distributed.size() == 1 and mine:
            return mine
        tensors = distributed.gather_named(mine.tensors() if mine else {}, reference.device)
        made_by = reference.embedder.identity if "thumbnails" in tensors else None
        return Embedded.from_tensors(tensors, "#{}".format, made_by=made_by, size=mine.size if mine else None)

    @staticmethod
    def _embed_alone(batches: Iterator[Raw], reference: Reference) -> Embedded:
        opened = open_role(batches, "generated", reference.settings)
        return opened if isinstance(opened, Embedded) else embed_reader(opened, reference.embedder, reference.settings)


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, nn.Module) else []
    try:
        if modes:
            model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training
