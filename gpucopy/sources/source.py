"""What every ordered source of images offers, and the concatenation of several."""

import bisect
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpucopy.sources.decode import Raw


class Source(ABC):
    """Images, or rows of features, that can be fetched by position. `fetch` is called from one thread."""

    count: int
    path: Path | None = None
    job_size = 64  # items fetched, and then decoded by one worker, at a time
    is_reference_batch = False

    @abstractmethod
    def fetch(self, span: range) -> list[Raw]: ...

    def fetch_all(self, spans: Iterable[range]) -> Iterator[list[Raw]]:
        return map(self.fetch, spans)

    def name(self, index: int) -> str:
        """Leads a person back to the image."""
        return f"#{index}"

    def origin(self) -> str:
        """Tells this source from every other that can be stamped, and stays when its content changes."""
        assert self.path
        return str(self.path.resolve())

    def stamp(self, span: range) -> str | None:
        """Text that changes whenever these items do; None if there is no telling."""
        return None


def file_stamp(path: str | Path) -> str:
    # The change time catches an edit whose modification time was put back.
    status = os.stat(path)  # noqa: PTH116 (pathlib doubles the cost over a million files)
    return f"{path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


class Container(Source):
    """A source that is a single file, which is open only while it is being read."""

    path: Path

    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label, self._stamp = path, label, file_stamp(path.resolve())

    def name(self, index: int) -> str:
        return f"{self.label}#{index}"

    def stamp(self, span: range) -> str | None:
        return f"{self._stamp}:{span.start}:{span.stop}"

    def close(self) -> None:
        """Let go of the file until the next fetch. Subclasses open it in a cached property, `_archive`."""
        if archive := self.__dict__.pop("_archive", None):
            archive.close()

    __del__ = close


class Chain(Source):
    def __init__(self, parts: Sequence[Source], path: Path | None = None) -> None:
        self.parts, self.path = parts, path
        self.starts = [0, *itertools.accumulate(part.count for part in parts)]
        self.count, self.job_size = self.starts[-1], min(part.job_size for part in parts)
        self.is_reference_batch = any(part.is_reference_batch for part in parts)
        self._reading: Source | None = None

    def _pieces(self, span: range) -> Iterator[tuple[Source, range]]:
        for number in range(bisect.bisect_right(self.starts, span.start) - 1, len(self.parts)):
            start, part = self.starts[number], self.parts[number]
            if start >= span.stop:
                return
            yield part, range(max(span.start - start, 0), min(span.stop - start, part.count))

    def fetch(self, span: range) -> list[Raw]:
        raws = []
        for part, piece in self._pieces(span):
            if part is not self._reading and isinstance(self._reading, Container):
                self._reading.close()  # thousands of shards would exhaust the file handles
            self._reading = part
            raws += part.fetch(piece)
        return raws

    def name(self, index: int) -> str:
        part, piece = next(self._pieces(range(index, index + 1)))
        return part.name(piece.start)

    def origin(self) -> str:
        return super().origin() if self.path else f"{self.parts[0].origin()} and {len(self.parts) - 1} more"

    def stamp(self, span: range) -> str | None:
        stamps = [part.stamp(piece) for part, piece in self._pieces(span)]
        return None if None in stamps else "\n".join(map(str, stamps))
