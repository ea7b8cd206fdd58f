"""Opens what a user gave for a role: images to be read, or features that are ready."""

import os
from typing import Any

from gpucopy.embedding.embedded import Embedded
from gpucopy.errors import InputError
from gpucopy.features import check_count, check_features
from gpucopy.settings import Settings
from gpucopy.sources.decode import Reading
from gpucopy.sources.opening import open_source
from gpucopy.sources.reader import Reader


def open_role(given: Any, role: str, settings: Settings, minimum: int = 1) -> Reader | Embedded:
    """Everything that can be checked without a backbone is checked here. Ready-made features are loaded."""
    if isinstance(given, Reader):
        return given
    if isinstance(given, str | os.PathLike) and os.fspath(given).endswith(".safetensors"):
        given = Embedded.load(given)
    if not isinstance(given, Embedded):
        is_real = role != "generated"
        framing = (settings.resize, settings.crop) if is_real else (None, None)
        reader = Reader(
            open_source(given, role), Reading(role, settings.range_of(role), *framing, settings.skip_corrupt)
        )
        if not reader.holds_features:
            check_count(reader.count or minimum, role, minimum)
            return reader
        given = Embedded(check_features(reader.read_features(), role), None, reader.source.name)
    check_count(len(given), role, minimum)
    wanted = [settings.resize, settings.crop]
    if role != "generated" and given.framing and any(wanted) and given.framing != wanted:
        raise InputError(f"{role} was embedded with resize and crop {given.framing}, not {wanted}. Embed it again.")
    return given
