"""Checks across the roles of an evaluation: mistakes that would otherwise give a plausible, wrong report."""

import functools
import itertools
import os
from typing import Any, NamedTuple

from torch.utils.data import Subset

from gpucopy.errors import InputError
from gpucopy.sources.opening import as_texts, given_files
from gpucopy.sources.reader import Reader


class _Paths(NamedTuple):
    """A role's files, each in its real folder."""

    listed: set[str]
    linked_to: set[str]  # by those that are symbolic links


def check_distinct(**roles: Any) -> None:
    """Refuse roles that are one object, or that share a file, however its path is spelled.

    Different files with equal content are a leak, which the report shows. So are two links to one file, since that
    is how Hugging Face's cache, DVC and git-annex store equal content.
    """
    given = {
        role: data.source if isinstance(data, Reader) else data for role, data in roles.items() if data is not None
    }
    paths = {role: _real_paths(given_files(data, role)) for role, data in given.items()} if len(given) > 1 else {}
    for role, other_role in itertools.combinations(given, 2):
        own, other = paths[role], paths[other_role]
        if _is_same(given[role], given[other_role]) or (own.listed and own.listed == other.listed):
            raise InputError(f"{role} and {other_role} are the same data. Each role needs its own images.")
        shared = (own.listed & other.listed) | (own.listed & other.linked_to) | (own.linked_to & other.listed)
        if shared:
            raise InputError(
                f"{role} and {other_role} overlap: {min(shared)} lies inside both ({len(shared):,} shared in all). "
                "Each role needs its own images."
            )


def _real_paths(files: list[str]) -> _Paths:
    real_folder = functools.cache(os.path.realpath)
    listed = {real_folder(folder) + os.sep + name for folder, name in map(os.path.split, files)}
    return _Paths(listed, set(map(os.path.realpath, filter(os.path.islink, listed))))


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Subset) and isinstance(other, Subset):
        return one.dataset is other.dataset and list(one.indices) == list(other.indices)
    texts = as_texts(one)
    return one is other or (bool(texts) and texts == as_texts(other))


def check_same_backbone(**makers: dict[str, str] | None) -> None:
    """Each role's `Embedded.made_by`. Plain arrays of features have none."""
    known = {role: (maker["backbone"], maker["weights_digest"]) for role, maker in makers.items() if maker}
    if len(set(known.values())) > 1:
        found = [f"{role} by {name} (weights {digest[:8] or 'none'})" for role, (name, digest) in known.items()]
        raise InputError(f"the features come from different backbones: {', '.join(found)}")
