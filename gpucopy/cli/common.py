"""What the commands share: printing, options and the release check."""

import dataclasses
import os
from pathlib import Path
from typing import Any, TypeVar

from gpucopy import distributed
from gpucopy.errors import InputError
from gpucopy.report.summary import percent

Options = dict[str, Any]
Group = TypeVar("Group")


def take(kind: type[Group], options: Options) -> Group:
    return kind(**{field.name: options[field.name] for field in dataclasses.fields(kind)})  # type: ignore[arg-type]


def say(text: object) -> None:
    if distributed.rank() == 0:
        print(text, flush=True)


def writable(folder: str) -> Path:
    """Find out now, not after the embedding."""
    path = Path(folder).expanduser()
    existing = next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"the results cannot be written to {folder}: {existing} is not a writable folder")
    return path


def release_check(rate: float, limit: float | None) -> int:
    """The exit status."""
    if limit is None or rate <= limit:
        return 0
    say(f"The copy rate, {percent(rate)}, is above the limit of {percent(limit)}.")
    return 1
