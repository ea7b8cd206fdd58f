"""What every ordered source of images offers, and the concatenation of several."""

import bisect
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpucopy.errors import InputError
from gpucopy.sources.decode import Raw
from gpucopy.sources.saving import save_raw


class NotImagesError(InputError):
    """A file is sound, but holds something other than images or features."""


class Source(ABC):
    """Images, or rows of features, that can be fetched by position.

    A new kind needs only `count` and `fetch`, which is called from one thread. With `stamp` it is cached too.
    """

    count: int
    path: Path | None = None
    job_size = 64  # the most items that are fetched, and then decoded by one worker, at a time
    is_encoded = False  # whether it delivers image files, which are cheap to hand to another process
    is_reference_batch = False  # an ADM file that holds statistics and only a sample of a training set

    @abstractmethod
    def fetch(self, span: range) -> list[Raw]: ...

    def fetch_all(self, spans: Iterable[range]) -> Iterator[list[Raw]]:
        return map(self.fetch, spans)

    def name(self, index: int) -> str:
        """Leads a person back to the image."""
        return f"#{index}"

    def files(self) -> list[str]:
        """The paths of the files that hold its images, where it knows them."""
        return []

    def origin(self) -> str:
        """Tells this source from every other that can be stamped, and stays when its content changes."""
        assert self.path
        return str(self.path.resolve())

    def stamp(self, span: range) -> str | None:
        """Text that changes whenever these items do; None if there is no telling."""
        return None

    def base_folder(self) -> Path | None:
        """The absolute path of the folder that `copy_to` reproduces, if there is one."""
        return None

    def copy_to(self, folder: Path, positions: Sequence[int]) -> None:
        """Write the items at these rising positions into `folder`, without loss."""
        for position in positions:
            (raw,) = self.fetch(range(position, position + 1))
            save_raw(raw, folder, stem=str(position))


def file_stamp(path: str | Path) -> str:
    """Text that changes whenever the file does."""
    # The change time catches an edit whose modification time was put back.
    status = os.stat(path)  # noqa: PTH116 (pathlib doubles the cost over a million files)
    return f"{path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


class Container(Source):
    """A source that is a single file, which is open only while it is being read. `label` starts its items' names."""

    path: Path

    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label = path, label
        self._stamp = file_stamp(path.resolve())

    @property
    def holds_images(self) -> bool:
        return self.count > 0

    def name(self, index: int) -> str:
        return f"{self.label}#{index}"

    def files(self) -> list[str]:
        return [str(self.path)]

    def base_folder(self) -> Path | None:
        return self.path.parent.resolve()

    def stamp(self, span: range) -> str | None:
        return f"{self._stamp}:{span.start}:{span.stop}"

    def close(self) -> None:
        """Let go of the file until the next fetch. Subclasses open it in a cached property, `_file`."""
        if file := self.__dict__.pop("_file", None):
            file.close()

    __del__ = close


class Chain(Source):
    """Several sources, one after another."""

    def __init__(self, parts: Sequence[Source], path: Path | None = None) -> None:
        self.parts, self.path = parts, path
        self.starts = [0, *itertools.accumulate(part.count for part in parts)]
        self.count = self.starts[-1]
        self.job_size = min(part.job_size for part in parts)
        self.is_encoded = all(part.is_encoded for part in parts)
        self.is_reference_batch = any(part.is_reference_batch for part in parts)
        self._open_part: Source | None = None

    def _pieces(self, span: range) -> Iterator[tuple[Source, range]]:
        """The parts that `span` touches, each with its own share of the span."""
        first = bisect.bisect_right(self.starts, span.start) - 1
        for number in range(first, len(self.parts)):
            start, part = self.starts[number], self.parts[number]
            if start >= span.stop:
                return
            yield part, range(max(span.start - start, 0), min(span.stop - start, part.count))

    def _switch_to(self, part: Source) -> None:
        if part is not self._open_part and isinstance(self._open_part, Container):
            self._open_part.close()  # thousands of shards would exhaust the file handles
        self._open_part = part

    def fetch(self, span: range) -> list[Raw]:
        raws = []
        for part, piece in self._pieces(span):
            self._switch_to(part)
            raws += part.fetch(piece)
        return raws

    def name(self, index: int) -> str:
        part, piece = next(self._pieces(range(index, index + 1)))
        return part.name(piece.start)

    def files(self) -> list[str]:
        return [file for part in self.parts for file in part.files()]

    def origin(self) -> str:
        return super().origin() if self.path else f"{self.parts[0].origin()} and {len(self.parts) - 1} more"

    def stamp(self, span: range) -> str | None:
        stamps = [part.stamp(piece) for part, piece in self._pieces(span)]
        return None if None in stamps else "\n".join(map(str, stamps))

    def base_folder(self) -> Path | None:
        bases = [base for part in self.parts if (base := part.base_folder())]
        return Path(os.path.commonpath(bases)) if bases else None

    def copy_to(self, folder: Path, positions: Sequence[int]) -> None:
        """The parts keep their places relative to one another, so that equal names do not meet."""
        common = self.base_folder()
        for number, part in enumerate(self.parts):
            start, stop = self.starts[number : number + 2]
            own = positions[bisect.bisect_left(positions, start) : bisect.bisect_left(positions, stop)]
            if own:
                self._switch_to(part)
                base = part.base_folder()
                place = base.relative_to(common) if base and common else f"part-{number}"
                part.copy_to(folder / place, [position - start for position in own])
