"""Sources that are one array: in memory, or streamed from an .npy or .npz file."""

import functools
import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpucopy.errors import InputError, brief
from gpucopy.features import as_tensor
from gpucopy.sources.decode import MAX_FILE_BYTES, Raw
from gpucopy.sources.objects import IMAGE_KEYS
from gpucopy.sources.saving import new_file
from gpucopy.sources.source import Container, NotImagesError, Source
from gpucopy.sources.values import channels_first
from gpucopy.storage import map_file

JOB_VALUES = 2**22
DEFLATE_RATIO = 1100  # no honest zip member expands further
_STATISTICS = ("mu", "sigma", "mean", "cov", "covariance", "std", "var")  # also with an ending, as in ADM's sigma_s
_CACHED_ENCODINGS = ("latents", "hidden_state")  # what kohya's scripts keep in an .npz beside each image


def _job_size(shape: tuple[int, ...]) -> int:
    return max(1, JOB_VALUES // max(1, math.prod(shape[1:])))


def _check_numeric(dtype: np.dtype, what: object) -> None:
    if dtype.kind not in "buif":
        raise NotImagesError(f"{what} holds {dtype} values, not numbers. Pickled objects are never loaded.")


class Array(Source):
    def __init__(self, values: Tensor | np.ndarray, role: str) -> None:
        if isinstance(values, np.ndarray):
            _check_numeric(values.dtype, role)
        channels_first(torch.empty(values.shape, device="meta"), role)  # only to check the shape
        self.values, self.role = values, role
        self.count, self.job_size = len(values), _job_size(values.shape)

    def fetch(self, span: range) -> list[Raw]:
        return [channels_first(as_tensor(self.values[span.start : span.stop]), self.role)]

    def copy_to(self, folder: Path, positions: Sequence[int]) -> None:
        rows = self.values[list(positions)]
        with new_file(folder / "images.npy") as file:
            np.save(file, rows.numpy(force=True) if isinstance(rows, Tensor) else rows)


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype


def _read_header(file: IO[bytes]) -> Header:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return Header(*read(file))


class ArrayFile(Container):
    """An .npy file, or one `member` of an .npz file: by default the one that holds images or features."""

    def __init__(self, path: Path, label: str, member: str | None = None) -> None:
        super().__init__(path, label)
        self.member = member
        self._headers: dict[str, Header] = {}  # of every member
        capacity = path.stat().st_size
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                self._headers = {name: _read_header(archive.open(name)) for name in archive.namelist()}
                self.member = member or self._choose_member()
                capacity = min(archive.getinfo(self.member).file_size, DEFLATE_RATIO * capacity)
            self.is_reference_batch = {"mu.npy", "sigma.npy"} <= self._headers.keys()

        self.shape, self._fortran_order, self.dtype = _read_header(self._file)
        self._offset = self._file.tell()
        self.close()
        if member is None:
            _check_numeric(self.dtype, path)
        self.count = self.shape[0] if self.shape else 0
        self.job_size = _job_size(self.shape)
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if self._offset + self.count * self._row_bytes > capacity:
            raise InputError(f"{path} declares an array of shape {self.shape}, but is too short to hold it")
        if self._row_bytes > MAX_FILE_BYTES:
            raise InputError(f"{path} declares shape {self.shape}; one image may take {MAX_FILE_BYTES:,} bytes")

    def _choose_member(self) -> str:
        ranks = {name.removesuffix(".npy"): len(header.shape) for name, header in self._headers.items()}
        statistics = [name for name in ranks if name.lower().partition("_")[0] in _STATISTICS]
        usable = [name for name in ranks if name not in statistics and not name.startswith(_CACHED_ENCODINGS)]
        candidates = [name for name in usable if ranks[name] > 2] or [name for name in usable if ranks[name] == 2]
        if statistics and not candidates:
            raise statistics_error(self.path, f"has only {', '.join(ranks)}")
        named = [name for name in candidates if name in ("arr_0", "features", *IMAGE_KEYS)] or candidates
        if len(named) != 1:
            error = InputError if any(ranks[name] > 2 for name in named) else NotImagesError
            raise error(f"{self.path} must hold one array of images or features; it has {', '.join(ranks)}")
        return list(self._headers)[list(ranks).index(named[0])]

    @property
    def holds_images(self) -> bool:
        return len(self.shape) > 2

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        if self.member is None:
            return self.path.open("rb")
        with zipfile.ZipFile(self.path) as archive:  # the member keeps the file open
            return archive.open(self.member)

    def _read_flat(self, span: range) -> np.ndarray:
        try:
            self._file.seek(self._offset + span.start * self._row_bytes)
            return np.frombuffer(self._file.read(len(span) * self._row_bytes), self.dtype)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InputError(f"{self.path} is damaged: {brief(error)}") from error

    @functools.cached_property
    def _fortran_array(self) -> np.ndarray:
        """In Fortran order each image is spread over the whole file."""
        return self._read_flat(range(self.count)).reshape(self.shape, order="F")

    def _rows(self, span: range) -> np.ndarray:
        if self._fortran_order:
            return self._fortran_array[span.start : span.stop]
        return self._read_flat(span).reshape(len(span), *self.shape[1:])

    def fetch(self, span: range) -> list[Raw]:
        return [channels_first(as_tensor(self._rows(span)), str(self.path))]

    def mapped(self) -> np.ndarray | None:
        """The whole array as a view of its file, if it lies there row by row."""
        if self.member is not None or self._fortran_order:
            return None
        return np.ndarray(self.shape, self.dtype, map_file(self.path), self._offset)

    def copy_to(self, folder: Path, positions: Sequence[int]) -> None:
        """As a file of the same name. An .npz keeps every array that has a row for each image, such as labels."""
        with new_file(folder / self.path.name) as file:
            if self.member is None:
                self._write_rows(file, positions)
                return
            with zipfile.ZipFile(self.path) as original, zipfile.ZipFile(file, "w") as copy:
                copy.compression = original.getinfo(self.member).compress_type
                for name, header in self._headers.items():
                    if header.shape[:1] == (self.count,) and not header.dtype.hasobject:
                        with copy.open(name, "w", force_zip64=True) as member:
                            ArrayFile(self.path, self.label, name)._write_rows(member, positions)

    def _write_rows(self, file: IO[bytes], positions: Sequence[int]) -> None:
        header = {
            "descr": np.lib.format.dtype_to_descr(self.dtype),
            "fortran_order": False,
            "shape": (len(positions), *self.shape[1:]),
        }
        np.lib.format.write_array_header_1_0(file, header)
        for position in positions:
            file.write(self._rows(range(position, position + 1)).tobytes())


def statistics_error(path: Path | None, evidence: str) -> NotImagesError:
    return NotImagesError(
        f"{path} holds statistics, such as those of a Fréchet distance: it {evidence}. Copies can only be found "
        "among the images themselves, or their features."
    )
