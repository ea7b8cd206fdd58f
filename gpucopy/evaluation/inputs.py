"""Opens and checks what a user gave, before anything is embedded."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from gpucopy.backbones.embedder import Embedder
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.opening import open_role
from gpucopy.errors import InputError
from gpucopy.evaluation import roles
from gpucopy.features import check_dimensions
from gpucopy.report.findings import IN_MEMORY, Label
from gpucopy.settings import Settings
from gpucopy.sources.labels import image_labels
from gpucopy.sources.reader import Reader
from gpucopy.sources.source import Source

Opened = Reader | Embedded


def open_roles(given: dict[str, Any], settings: Settings) -> dict[str, Opened]:
    if given["train"] is None:
        raise InputError("train is needed: the images that the generator was trained on")
    roles.check_distinct(**given)
    return {role: open_role(data, role, settings) for role, data in given.items() if data is not None}


def check_comparable(opened: dict[str, Opened], get_embedder: Callable[[], Embedder]) -> None:
    """All features must come from one backbone. It is built only if some role holds images."""
    ready = {role: data for role, data in opened.items() if isinstance(data, Embedded)}
    makers = {role: data.made_by for role, data in ready.items()}
    widths = {role: data.features.shape[1] for role, data in ready.items()}
    has_plain_features = None in makers.values()
    for role, data in opened.items():
        if isinstance(data, Reader):
            embedder = get_embedder()
            makers[role] = embedder.identity
            if has_plain_features and data.first is not None:
                widths[f"{role} (by {embedder.name})"] = embedder(data.first).shape[1]
    roles.check_same_backbone(**makers)
    advice = "An (n, d) array counts as features, which must all come from one backbone. Reshape flattened images."
    check_dimensions(advice, **widths)


def describe(given: Any) -> str:
    """Where a role's images came from, for the report."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if isinstance(given, list | tuple) and given and isinstance(given[0], str | os.PathLike):
        return os.fspath(given[0]) + (f" and {len(given) - 1:,} more" if len(given) > 1 else "")
    path = given.path if isinstance(given, Source) else None
    return os.fspath(path) if path else IN_MEMORY


def read_groups(groups: Any, samples: Opened) -> list[Label | None] | None:
    """One label for each position in the samples' source. `groups` lists them, or says where they are."""
    if groups is None:
        return None
    if isinstance(groups, str | os.PathLike):
        if isinstance(samples, Embedded):
            raise InputError("ready-made features carry no labels. Give groups as a list with one for each sample.")
        return list(image_labels(samples.source, os.fspath(groups)))
    labels = [_plain(label) for label in (groups.tolist() if hasattr(groups, "tolist") else groups)]
    count = len(samples) + len(samples.skipped) if isinstance(samples, Embedded) else samples.count
    if count is not None and len(labels) != count:
        raise InputError(f"groups has {len(labels):,} labels, but there are {count:,} samples. Give one for each.")
    return labels


def _plain(label: Any) -> Label | None:
    """A value that JSON can hold. A missing one, such as NaN in a table, leaves its sample out of every group."""
    value = label.tolist() if hasattr(label, "tolist") else label
    if value is None or (isinstance(value, float) and not np.isfinite(value)):
        return None
    return value if isinstance(value, Label) else str(value)
