"""Draws from a saved set of samples. None repeats a sample, since a repeat looks like a loss of diversity."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gpucopy.embedding.details import is_large
from gpucopy.embedding.embedded import VARIANT_PREFIX, Embedded

JACKKNIFE_GROUPS = 10
MIN_JACKKNIFE_SAMPLES = 20  # with fewer, what is left without a group is too little for some metrics


def disjoint_draws(samples: Embedded, size: int | None, most: int, rng: np.random.Generator) -> list[Embedded]:
    """Up to `most` random draws of `size` samples that share none. A set with no more than `size` is one draw."""
    if size is None or size >= len(samples):
        return [samples]
    shuffled = rng.permutation(len(samples))
    count = min(most, len(samples) // size)
    return [select_rows(samples, np.sort(rows)) for rows in shuffled[: count * size].reshape(count, size)]


def jackknife_sets(samples: Embedded, rng: np.random.Generator) -> Iterator[Embedded]:
    """The samples with each of ten random groups left out in turn."""
    if len(samples) < MIN_JACKKNIFE_SAMPLES:
        return
    group_of = rng.permutation(len(samples)) % JACKKNIFE_GROUPS
    for group in range(JACKKNIFE_GROUPS):
        yield select_rows(samples, np.flatnonzero(group_of != group))


def select_rows(images: Embedded, rows: np.ndarray) -> Embedded:
    """The images in `rows`, which must rise. They keep their names, positions and variants."""
    chosen = torch.zeros(len(images), dtype=torch.bool)
    chosen[torch.from_numpy(rows)] = True
    tensors = images.tensors()
    selected = _masked({name: each for name, each in tensors.items() if not name.startswith(VARIANT_PREFIX)}, chosen)
    variants = {}
    if images.variants and images.variant_counts is not None:
        variants = _masked(images.variants, chosen.repeat_interleave(images.variant_counts.cpu().long()))
    subset = Embedded.from_tensors(selected, images.name_at)
    return dataclasses.replace(
        images,
        features=subset.features,
        thumbnails=subset.thumbnails,
        details=subset.details,
        variant_counts=subset.variant_counts,
        variants=variants,
        positions=[images.position(row) for row in rows.tolist()],
    )


def _masked(tensors: dict[str, Tensor], chosen: Tensor) -> dict[str, Tensor]:
    """The rows of the `chosen` images. A tensor has a row for every image, or only for every large one."""
    masks = {len(chosen): chosen}  # by the number of rows
    if "sizes" in tensors:
        large = torch.tensor([is_large(*size) for size in tensors["sizes"].tolist()], dtype=torch.bool)
        masks[int(large.sum())] = chosen[large]
    return {name: tensor[masks[len(tensor)].to(tensor.device)] for name, tensor in tensors.items()}
