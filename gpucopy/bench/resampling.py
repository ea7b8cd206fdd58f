"""Draws from a ready set of samples. None repeats a sample, since a repeat looks like a loss of diversity."""

from collections.abc import Iterator

import numpy as np
import torch

from gpucopy.embedding.details import is_large
from gpucopy.embedding.embedded import Embedded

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
    """The images in `rows`, which must rise. They keep their names and positions."""
    chosen = torch.from_numpy(rows)
    rows_by_length = {len(images): chosen}
    if images.details is not None:
        # Some details have a row only for each large image.
        large = torch.tensor([is_large(*size) for size in images.details.sizes.tolist()])
        row_among_large = large.cumsum(0) - 1
        rows_by_length[int(large.sum())] = row_among_large[chosen[large[chosen]]]
    tensors = {name: each[rows_by_length[len(each)].to(each.device)] for name, each in images.tensors().items()}
    others = {name: value for name, value in vars(images).items() if name not in ("features", "thumbnails", "details")}
    others["positions"] = [images.position(row) for row in rows.tolist()]
    return Embedded.from_tensors(tensors, **others)
