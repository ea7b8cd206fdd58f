"""Checks across the roles of an evaluation: mistakes that would otherwise give a plausible, wrong report."""

import itertools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from gpucopy.errors import InputError


def check_distinct(**roles: Any) -> None:
    for (role, one), (other_role, other) in itertools.combinations(roles.items(), 2):
        if one is None or other is None:
            continue
        if _same(one, other):
            raise InputError(f"{role} and {other_role} are the same data. Each role needs its own images.")
        paths = [Path(path).resolve() for path in (one, other) if isinstance(path, str | os.PathLike) and path]
        if len(paths) == 2:
            outer, inner = sorted(paths)
            if inner.is_dir() and inner.is_relative_to(outer) and not inner.relative_to(outer).parts[0].startswith("."):
                raise InputError(f"{role} and {other_role} overlap: {inner} lies inside {outer}")


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return Path(one).resolve() == Path(other).resolve()
    if isinstance(one, Subset) and isinstance(other, Subset):
        return one.dataset is other.dataset and list(one.indices) == list(other.indices)
    return one is other


def check_unseen(heldout_scores: Tensor) -> None:
    """Held-out images that are mostly training images would make every copy look like chance."""
    share = float((heldout_scores < 0.01).to(torch.float64).mean())
    if share > 0.5:
        raise InputError(
            f"{share:.0%} of the heldout images are also in train. Give images that the model never saw, "
            "or leave heldout out."
        )


def check_same_backbone(**makers: dict[str, str] | None) -> None:
    known = {role: (maker["backbone"], maker["weights_digest"]) for role, maker in makers.items() if maker}
    if len(set(known.values())) > 1:
        found = ", ".join(
            f"{role} by {name} (weights {digest[:8] or 'none'})" for role, (name, digest) in known.items()
        )
        raise InputError(f"the features come from different backbones: {found}")
