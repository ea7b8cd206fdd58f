"""Image files in a column of a Parquet file: a Hugging Face image column (bytes and path), or plain bytes."""

import bisect
import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpucopy.errors import import_extra
from gpucopy.sources.decode import Corrupt, Raw
from gpucopy.sources.objects import choose_image_key
from gpucopy.sources.saving import new_file
from gpucopy.sources.source import Container, NotImagesError

_IMAGE_TYPE = re.compile(r"(large_)?binary|struct<.*bytes: ")


class Parquet(Container):
    is_encoded = True

    def __init__(self, path: Path, label: str) -> None:
        super().__init__(path, label)
        schema, metadata = self._file.schema_arrow, self._file.metadata
        candidates = [field.name for field in schema if _IMAGE_TYPE.match(str(field.type))]
        self.column = choose_image_key(candidates, candidates)
        if self.column is None:
            raise NotImagesError(f"{path} must have one image column; its columns are {', '.join(schema.names)}")
        self.count = metadata.num_rows
        group_sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        self._group_starts = [0, *itertools.accumulate(group_sizes)]
        self.close()

    @functools.cached_property
    def _file(self) -> Any:
        return import_extra("pyarrow.parquet", "parquet").ParquetFile(self.path)

    def close(self) -> None:
        super().close()
        self._loaded_group: int | None = None
        self._cells: Any = None

    def _group_of(self, index: int) -> int:
        return bisect.bisect_right(self._group_starts, index) - 1

    def _read(self, index: int) -> Raw:
        group = self._group_of(index)
        if group != self._loaded_group:
            self._cells = self._file.read_row_group(group, [self.column])[0]
            self._loaded_group = group
        cell = self._cells[index - self._group_starts[group]].as_py()
        content = cell["bytes"] if isinstance(cell, dict) else cell
        return content or Corrupt("its row holds no bytes")

    def fetch(self, span: range) -> list[Raw]:
        return [self._read(index) for index in span]

    def copy_to(self, folder: Path, positions: Sequence[int]) -> None:
        """As a Parquet file of the same name, with every column."""
        writer_type = import_extra("pyarrow.parquet", "parquet").ParquetWriter
        with new_file(folder / self.path.name) as file, writer_type(file, self._file.schema_arrow) as writer:
            for group, members in itertools.groupby(positions, self._group_of):
                rows = [position - self._group_starts[group] for position in members]
                writer.write_table(self._file.read_row_group(group).take(rows))
