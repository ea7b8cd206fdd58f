"""Recognises real data of which each rank was given only a part, and makes one set of the parts.

`split_dataset_by_node` and WebDataset do that. Compared with one part alone, most copies would be missed.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gpucopy import distributed
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.opening import open_role
from gpucopy.monitor.joining import join_in_place
from gpucopy.settings import Settings
from gpucopy.sources.reader import Reader
from gpucopy.storage import text_digest

PROBES = 32  # images that the ranks compare, to see whether they were given the same set

Opened = Reader | Embedded


def whole_set(given: Any, role: str, settings: Settings, embed: Callable[[Opened], Embedded]) -> Any:
    """What to give `Reference` for a role: one set, which may be divided among the ranks. Every rank must call it."""
    if given is None or distributed.size() == 1:
        return given
    opened = _open(given, role, settings)
    with distributed.failing_together():
        fingerprint = _fingerprint(opened)
    fingerprints = set(distributed.gather_objects(fingerprint))
    if len(fingerprints) == 1 and None not in fingerprints:
        return given

    rank = distributed.rank()
    with distributed.failing_together():
        part = _named_by_rank(embed(opened), rank)
    # Several ranks may have read the same images, perhaps in another order. Only the first of them counts.
    contents = distributed.gather_objects(_unordered_digest(part))
    is_first = contents.index(contents[rank]) == rank
    return join_in_place([part] if is_first else [])


def _open(given: Any, role: str, settings: Settings) -> Opened:
    open_given = functools.partial(open_role, given, role, settings)
    if isinstance(given, str):  # it may name a data set to download
        return distributed.download_once(open_given)
    with distributed.failing_together():
        return open_given()


def _fingerprint(opened: Opened) -> str | None:
    """A digest of the set's size and of a few evenly spaced images; None for a stream, which cannot be probed."""
    count = len(opened) if isinstance(opened, Embedded) else opened.count
    if count is None:
        return None
    positions = range(0, count, max(1, count // PROBES))
    probes = (opened.features[at] if isinstance(opened, Embedded) else opened.original(at) for at in positions)
    return text_digest(f"{count} {[_digest(probe) for probe in probes if probe is not None]}")


def _unordered_digest(images: Embedded) -> str:
    # Thumbnails, because the last bits of features depend on the batch that an image was in.
    rows = images.features if images.thumbnails is None else images.thumbnails
    return text_digest(" ".join(sorted(map(_digest, rows.cpu()))))


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest()


def _named_by_rank(images: Embedded, rank: int) -> Embedded:
    """A name such as "#3" leads back to the image only together with its rank."""
    prefix = f"rank {rank}: "
    skipped = {prefix + name: reason for name, reason in images.skipped.items()}
    return dataclasses.replace(images, name_at=lambda position: prefix + images.name_at(position), skipped=skipped)
