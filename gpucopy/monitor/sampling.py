"""Draws a model's samples: with the same noise every time, and leaving the model as it was."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from gpucopy import distributed
from gpucopy.embedding.embedded import Draw
from gpucopy.errors import InputError, import_named
from gpucopy.memory import is_out_of_memory
from gpucopy.monitor.batches import Batch, Group, read_groups, read_images
from gpucopy.monitor.core import Monitor
from gpucopy.randomness import seeded
from gpucopy.sources.decode import count_of

# Given the numbers of the samples that are wanted, it returns that many images, and perhaps their groups.
Sample = Callable[[range], Any]


def bind_sample(sample: Callable[..., Any] | str, model: Any) -> Callable[..., Any]:
    """A function of n, from a function of (model, n), its import path, or the name of a method of the model."""
    if isinstance(sample, str) and "." not in sample and ":" not in sample:
        if not callable(getattr(model, sample, None)):
            raise InputError(f"sample={sample!r} is neither a method of {type(model).__name__} nor an import path")
        return getattr(model, sample)
    return functools.partial(import_named(sample, "sample") if isinstance(sample, str) else sample, model)


@dataclass
class Sampler:
    monitor: Monitor
    batch_size: int | None = None  # None is a rank's whole share. It halves whenever the GPU runs out of memory.
    strict: bool = False  # see `read_images`
    progress: bool = False

    def draw(self, model: Any, sample: Sample, count: int, groups: Sequence[Group] = ()) -> list[Batch]:
        """This rank's share of `count` samples. `groups` has one for each of them all, or is empty.

        Every rank must call this. All call `sample` equally often, since under FSDP each call needs them all, and
        if one call fails, all ranks raise before the next.
        """
        batches = []
        remaining = range(count)[distributed.share(count)]
        hidden = None if self.progress and distributed.rank() == 0 else True  # None shows it on a terminal
        with tqdm(total=len(remaining), desc="Sampling", unit=" images", leave=False, disable=hidden) as bar:
            while any(distributed.gather_objects(len(remaining))):
                with distributed.failing_together():
                    if not remaining:
                        self._call(model, sample, range(1))  # only to take part
                    elif batch := self._try_batch(model, sample, remaining[: self.batch_size], groups):
                        batches.append(batch)
                        remaining = remaining[len(batch.images) :]
                        bar.update(len(batch.images))
        return batches

    def _try_batch(self, model: Any, sample: Sample, numbers: range, groups: Sequence[Group]) -> Batch | None:
        """None if the batch was too large, and the next will be smaller."""
        try:
            result = self._call(model, sample, numbers)
        except Exception as error:
            if not is_out_of_memory(error) or len(numbers) == 1:
                raise
            self.batch_size = len(numbers) // 2
            return None
        raws = read_images(result, self.monitor.reading, self.strict)
        if count_of(raws) != len(numbers):
            raise InputError(f"sample was asked for {len(numbers)} images and returned {count_of(raws)}")
        own_groups = list(groups[numbers.start : numbers.stop]) or read_groups(result, raws)
        seed = self._seed(numbers)
        draws = [Draw(seed, len(numbers), position) for position in range(len(numbers))]
        return self.monitor.embed(raws, own_groups, draws)

    def _call(self, model: Any, sample: Sample, numbers: range) -> Any:
        with seeded(self._seed(numbers)), torch.no_grad(), _evaluation_mode(model):
            try:
                return sample(numbers)
            except TypeError as error:
                error.add_note("gpucopy calls sample(model, n). For a method that takes only n, give its name.")
                raise

    def _seed(self, numbers: range) -> int:
        # Hashed, so that this noise is not what training drew under the same seed.
        return int(np.random.SeedSequence([self.monitor.settings.seed, numbers.start]).generate_state(1)[0])


@contextmanager
def _evaluation_mode(model: Any) -> Iterator[None]:
    """Each submodule gets its own mode back, as some may have been frozen in evaluation mode."""
    if not isinstance(model, nn.Module):
        yield
        return
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training
