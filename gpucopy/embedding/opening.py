"""Opens what a user gave for a role: images to be read, or features that are ready."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from gpucopy.embedding.cache import cache_folder
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.spool import Spool
from gpucopy.errors import InputError
from gpucopy.features import as_features, check_count, check_features
from gpucopy.settings import Settings
from gpucopy.sources.arrays import Array, ArrayFile, statistics_error
from gpucopy.sources.opening import open_source
from gpucopy.sources.reader import Reader
from gpucopy.sources.source import Source
from gpucopy.sources.values import Reading


def open_role(given: Any, role: str, settings: Settings, minimum: int = 1) -> Reader | Embedded:
    """Everything that can be checked without a backbone is checked here. Ready-made features are loaded."""
    if isinstance(given, Reader):
        return given
    spool_folder = cache_folder() if settings.cache else None
    if isinstance(given, str | os.PathLike) and os.fspath(given).endswith(".safetensors"):
        given = Embedded.load(given, spool_folder)
    is_real = role != "generated"  # samples already have the framing that training gave the real images
    framing = [settings.resize, settings.crop] if is_real else [None, None]

    if not isinstance(given, Embedded):
        reading = Reading(role, settings.range_of(role), framing[0], framing[1], settings.skip_corrupt)
        reader = Reader(open_source(given, role), reading)
        if not reader.holds_features:
            check_count(reader.count or minimum, role, minimum)
            return reader
        given = Embedded(_read_features(reader, spool_folder), None, reader.source.name)

    check_count(len(given), role, minimum)
    if given.framing and any(framing) and given.framing != framing:
        raise InputError(f"{role} was embedded with resize and crop {given.framing}, not {framing}. Embed it again.")
    return given


def _read_features(reader: Reader, spool_folder: Path | None) -> Tensor:
    """Features in files stay on disk: in their own file if that can be used as it is, or else in `spool_folder`."""
    source = reader.source
    if isinstance(source, Array):
        return check_features(source.values, reader.role)
    is_in_files = isinstance(source, Source) and bool(source.files())
    values: Any = None
    if isinstance(source, ArrayFile) and source.dtype in (np.float32, np.float64):
        values = source.mapped()
    if values is None:
        values = _join_rows(reader, spool_folder if is_in_files else None)
    features = check_features(values, reader.role)
    if is_in_files and _is_covariance(features):
        raise statistics_error(source.path, "is a symmetric matrix")
    return features


def _join_rows(reader: Reader, spool_folder: Path | None) -> Tensor:
    spool = Spool(spool_folder)
    for job in reader.decoded([range(reader.count or 0)]):
        for rows in job.runs:
            if spool.empty is not None and rows.shape[1:] != spool.empty.shape[1:]:
                shapes = f"{tuple(spool.empty.shape[1:])} and {tuple(rows.shape[1:])}"
                raise InputError(f"{reader.role} mixes rows of shapes {shapes}")
            spool.append(as_features(rows, reader.role, minimum=0))
    return spool.finish()


def _is_covariance(matrix: Tensor) -> bool:
    rows, columns = matrix.shape
    return rows == columns > 1 and matrix.allclose(matrix.T, rtol=1e-4, atol=1e-6 * float(matrix.abs().max()))
