"""Finds the paths that a user's text stands for: `~`, braces such as `{000..099}`, and wildcards."""

import glob
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from gpucopy.errors import InputError
from gpucopy.sources.files import unreadable
from gpucopy.sources.names import IMAGE_SUFFIXES, TEXT_SUFFIXES, natural_order

MAX_BRACE_PATHS = 1_000_000
_BRACE_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")


class Matches(NamedTuple):
    paths: list[str]
    by_wildcard: bool  # which also matches files that are not meant, such as captions


def expand(text: str, role: str) -> list[Matches]:
    """A path that exists is taken as it is. Each alternative in braces must match something."""
    path = os.path.expanduser(text)  # noqa: PTH111 (pathlib would turn "" into ".")
    if os.path.exists(path):  # noqa: PTH110
        return [Matches([path], by_wildcard=False)]
    path_count = math.prod(abs(int(last) - int(first)) + 1 for first, last in _BRACE_RANGE.findall(path))
    if path_count > MAX_BRACE_PATHS:
        raise InputError(f"{role}: {text!r} stands for {path_count:,} paths; the limit is {MAX_BRACE_PATHS:,}")
    try:
        patterns = braceexpand(path, escape=False)
    except ValueError:  # the braces do not pair up
        patterns = iter([path])
    return [_match(pattern, role) for pattern in patterns]


def _match(pattern: str, role: str) -> Matches:
    if os.path.exists(pattern):  # noqa: PTH110
        return Matches([pattern], by_wildcard=False)
    _check_folders(pattern)
    matches = glob.glob(pattern, recursive=True)  # noqa: PTH207 (pathlib's takes no absolute pattern)
    if not matches:
        raise InputError(f"{role}: there is no file or folder {pattern!r}")
    # `**` matches a folder and also what it holds.
    if folders := {Path(match) for match in filter(os.path.isdir, matches)}:
        matches = [match for match in matches if folders.isdisjoint(Path(match).parents)]
    return Matches(sorted(set(matches), key=natural_order), by_wildcard=True)


def _check_folders(pattern: str) -> None:
    """glob passes over the folders that it cannot enter, so try each one that the pattern leads through."""
    for step in Path(pattern), *Path(pattern).parents:
        folder_pattern = str(step.parent)
        for match in glob.iglob(folder_pattern, recursive=True):  # noqa: PTH207
            if match.lower().endswith(IMAGE_SUFFIXES + TEXT_SUFFIXES):
                continue
            try:
                os.scandir(match).close()
            except NotADirectoryError:
                continue
            except OSError as error:
                raise unreadable(error) from error
        if glob.escape(folder_pattern) == folder_pattern:  # the folders above have no wildcard, and are not searched
            return
