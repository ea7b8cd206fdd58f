"""Joins tensors end to end without holding them twice, and on disk once they grow large."""

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from gpucopy import storage
from gpucopy.errors import brief


class Spool:
    """With a `folder`, a large result is a view of a file there, which has no name and goes when the view does."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        self._size = 0  # bytes
        self.empty: Tensor | None = None  # no rows, but the type and shape of the first

    def append(self, rows: Tensor) -> None:
        if self.empty is None:
            self.empty = torch.empty((0, *rows.shape[1:]), dtype=rows.dtype, device="cpu")
        content = rows.to("cpu", self.empty.dtype).contiguous().view(-1).view(torch.uint8).numpy().data
        if self._folder and self._size + len(content) >= storage.MIN_MAPPED_BYTES:
            self._write(content, self._folder)
        else:
            self._memory += content
        self._size += len(content)

    def _write(self, content: memoryview, folder: Path) -> None:
        try:
            if self._file is None:
                folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115 (closed by `finish`)
            _write_all(self._file, memoryview(self._memory))
            self._memory = bytearray()
            _write_all(self._file, content)
        except OSError as error:
            warnings.warn(f"going on in memory, as {folder} cannot be written: {brief(error)}", stacklevel=2)
            self._return_to_memory(content)

    def _return_to_memory(self, content: memoryview) -> None:
        earlier: bytes | bytearray = self._memory
        if self._file:
            with self._file:
                self._file.seek(0)
                earlier = earlier or self._file.read()[: self._size]  # the failed write may have left a part
        self._folder = self._file = None
        self._memory = bytearray().join([earlier, content])

    def finish(self) -> Tensor:
        assert self.empty is not None
        if self._size == 0:
            return self.empty
        content: storage.Mapped = self._memory
        if self._file:
            with self._file:
                content = storage.map_open_file(self._file)
        return torch.frombuffer(content, dtype=self.empty.dtype).view(-1, *self.empty.shape[1:])


def _write_all(file: IO[bytes], content: memoryview) -> None:
    while content:  # an unbuffered file may take only a part
        content = content[file.write(content) :]


class Spools:
    """A `Spool` for each name."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._spools: dict[str, Spool] = {}

    def append(self, tensors: Mapping[str, Tensor]) -> None:
        for name, rows in tensors.items():
            self._spools.setdefault(name, Spool(self._folder)).append(rows)

    def finish(self) -> dict[str, Tensor]:
        return {name: spool.finish() for name, spool in self._spools.items()}
