"""What the commands share: printing, options and the release check."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

from gpucopy import distributed
from gpucopy.report.summary import percent
from gpucopy.storage import check_writable

Options = dict[str, Any]
Dataclass = TypeVar("Dataclass")


def from_options(kind: type[Dataclass], options: Options) -> Dataclass:
    """The dataclass `kind`, with each field set to the option of its name."""
    return kind(**{field.name: options[field.name] for field in dataclasses.fields(kind)})  # type: ignore[arg-type]


def say(text: object) -> None:
    """Print once, however many processes run the command."""
    if distributed.rank() == 0:
        print(text, flush=True)


def writable(folder: str) -> Path:
    """The folder for the results. It is checked now, and not after the long work."""
    path = Path(folder).expanduser()
    check_writable(path.absolute(), folder)
    return path


def release_check(rate: float, limit: float | None) -> int:
    """The exit status under --fail-above: 1 if the copy rate is above the limit, and otherwise 0."""
    if limit is None or rate <= limit:
        return 0
    say(f"The copy rate, {percent(rate)}, is above the limit of {percent(limit)}.")
    return 1
