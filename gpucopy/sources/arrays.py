"""Sources that are one array: in memory, or streamed from an .npy or .npz file."""

import functools
import math
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from gpucopy.errors import InputError, brief
from gpucopy.features import as_tensor
from gpucopy.sources.decode import MAX_FILE_BYTES, Raw, channels_first
from gpucopy.sources.objects import IMAGE_KEYS
from gpucopy.sources.source import Container, Source

JOB_VALUES = 2**22
DEFLATE_RATIO = 1100  # no honest zip member expands further


def _job_size(shape: tuple[int, ...]) -> int:
    return max(1, JOB_VALUES // max(1, math.prod(shape[1:])))


def _check_numeric(dtype: np.dtype, what: object) -> None:
    if dtype.kind not in "buif":
        raise InputError(f"{what} holds {dtype} values, not numbers. Pickled objects are never loaded.")


class Array(Source):
    def __init__(self, values: Tensor | np.ndarray, role: str) -> None:
        if isinstance(values, np.ndarray):
            _check_numeric(values.dtype, role)
        channels_first(torch.empty(values.shape, device="meta"), role)
        self.values, self.role, self.count, self.job_size = values, role, len(values), _job_size(values.shape)

    def fetch(self, span: range) -> list[Raw]:
        return [channels_first(as_tensor(self.values[span.start : span.stop]), self.role)]


class ArrayFile(Container):
    def __init__(self, path: Path, label: str) -> None:
        super().__init__(path, label)
        self.member, size = None, path.stat().st_size
        if path.suffix.lower() == ".npz":
            self.member = self._choose_member()
            size = min(self.member.file_size, DEFLATE_RATIO * size)
        self.shape, self.fortran_order, self.dtype = _read_header(self._archive)
        _check_numeric(self.dtype, path)
        self.offset, self.row_bytes = self._archive.tell(), math.prod(self.shape[1:]) * self.dtype.itemsize
        self.count, self.job_size = self.shape[0] if self.shape else 0, _job_size(self.shape)
        if self.offset + self.count * self.row_bytes > size:
            raise InputError(f"{path} declares an array of shape {self.shape}, but is too short to hold it")
        if self.row_bytes > MAX_FILE_BYTES:
            raise InputError(f"{path} declares shape {self.shape}; one image may take {MAX_FILE_BYTES:,} bytes")
        self.close()

    def _choose_member(self) -> zipfile.ZipInfo:
        with zipfile.ZipFile(self.path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            ranks = {name: len(_read_header(archive.open(member))[0]) for name, member in members.items()}
        self.is_reference_batch = {"mu", "sigma"} <= members.keys()
        tables = [name for name, rank in ranks.items() if rank == 2 and not name.startswith("sigma")]
        arrays = [name for name, rank in ranks.items() if rank > 2] or tables
        named = [name for name in arrays if name in ("arr_0", "features", *IMAGE_KEYS)] or arrays
        if len(named) != 1:
            raise InputError(f"{self.path} must hold one array of images or features; it has {', '.join(members)}")
        return members[named[0]]

    @functools.cached_property
    def _archive(self) -> IO[bytes]:
        if self.member is None:
            return self.path.open("rb")
        with zipfile.ZipFile(self.path) as archive:  # the member keeps the file open
            return archive.open(self.member)

    def _read(self, span: range) -> np.ndarray:
        try:
            self._archive.seek(self.offset + span.start * self.row_bytes)
            return np.frombuffer(self._archive.read(len(span) * self.row_bytes), self.dtype)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InputError(f"{self.path} is damaged: {brief(error)}") from error

    @functools.cached_property
    def _whole(self) -> np.ndarray:
        """In Fortran order each image is spread over the whole file."""
        return self._read(range(self.count)).reshape(self.shape, order="F")

    def fetch(self, span: range) -> list[Raw]:
        if self.fortran_order:
            rows = self._whole[span.start : span.stop]
        else:
            rows = self._read(span).reshape(len(span), *self.shape[1:])
        return [channels_first(as_tensor(rows), str(self.path))]


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
