"""Checks one role's source, then reads it in jobs that workers decode ahead of the forward pass."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator

import torch
from torch import Tensor

from gpucopy.errors import GpucopyError, InputError
from gpucopy.resize import frame
from gpucopy.sources.decode import Decoded, Raw, count_of, decode, likely_pixels
from gpucopy.sources.objects import Items, Stream
from gpucopy.sources.source import Source
from gpucopy.sources.values import WHITE_LEVELS, BitDepthError, Reading, check_fills, check_within
from gpucopy.sources.workers import Workers

JOB_PIXELS = 2**23  # about 30 ms of decoding, and 25 MB of pixels
HEAD_SIZE = 16  # images that are fetched to check a source

Job = tuple[int, list[Raw]]  # the position of its first image, and its images
Work = Callable[[list[Raw], Reading], Decoded]


def spans(whole: range, size: int) -> list[range]:
    """`whole`, cut into consecutive ranges of at most `size`."""
    return [whole[start : start + size] for start in range(0, len(whole), size)]


class Reader:
    """An opened source. Its first images are checked at once, and `decoded` reads the rest."""

    def __init__(self, source: Source | Stream, reading: Reading) -> None:
        self.source, self.role = source, reading.role
        self.reading = dataclasses.replace(reading, white_level=WHITE_LEVELS[0])  # until an image is brighter
        self.count = source.count if isinstance(source, Source) else None
        if self.count == 0:
            raise InputError(f"{self.role} holds no images" + (f": {source.path}" if source.path else ""))
        if source.is_reference_batch and self.role == "train":
            raise InputError(
                f"train: {source.path} is an ADM reference batch (it has mu and sigma). It holds only a sample of "
                "the training set, so most copies would be missed. Give the whole training set."
            )

        head = source.head if isinstance(source, Stream) else source.fetch(self._head_span(source))
        self.holds_features = isinstance(head[0], Tensor) and head[0].ndim == 2
        self._holds_files = not isinstance(head[0], Tensor) and source.is_encoded
        self.first: Tensor | None = None  # the first image, (1, 3, h, w)
        self.job_size = source.job_size
        if self.holds_features:
            return
        try:
            self._inspect(head)
        except BitDepthError as error:
            self.raise_white_level(error)
            self._inspect(head)

    @staticmethod
    def _head_span(source: Source) -> range:
        return range(min(source.count, source.job_size, HEAD_SIZE))

    def raise_white_level(self, error: BitDepthError) -> None:
        """Scale 16-bit images as `error` asks. Whatever has been read must then be read again."""
        self.reading = dataclasses.replace(self.reading, white_level=error.white_level)

    def _inspect(self, head: list[Raw]) -> None:
        """Check the pixel values, and learn from the first image how many make a job."""
        self._check_values([raw for raw in head if isinstance(raw, Tensor)])
        runs = self._checked(decode(head[:1], self.reading), 0).runs
        if runs and len(runs[0]):
            image = runs[0][:1]
            self.first = frame(image.cpu(), self.reading.resize, self.reading.crop)
            self.job_size = min(self.job_size, _power_of_two(JOB_PIXELS // likely_pixels(image)))

    def _check_values(self, head: list[Tensor]) -> None:
        """Arrays are checked whole; a Dataset or stream by its first images now, and by the rest as they come."""
        if not head or head[0].dtype == torch.uint8:
            return
        batches: Iterable[Raw] = head
        if not isinstance(self.source, Items | Stream):
            jobs = self.source.fetch_all(spans(range(self.source.count), self.job_size))
            batches = itertools.chain.from_iterable(jobs)
        extremes = [torch.stack(torch.aminmax(raw.float())).cpu() for raw in batches if isinstance(raw, Tensor)]
        least, most = map(float, torch.aminmax(torch.stack(extremes)))
        check_within(least, most, head[0].dtype, self.reading)
        if head[0].is_floating_point():
            check_fills(least, most, self.reading)

    def decoded(
        self, wanted: list[range], work: Work = decode, stream_span: int | None = None
    ) -> Generator[Decoded, None, None]:
        """What `work` makes of the wanted spans, in order, in jobs that never cross from one span to the next.

        A stream is read whole, as if in spans of `stream_span` images.
        """
        jobs = _stream_jobs(self.source, stream_span) if isinstance(self.source, Stream) else self._jobs(wanted)
        starts: collections.deque[int] = collections.deque()
        file_count = sum(map(len, wanted)) if self._holds_files else 0
        with contextlib.closing(Workers(file_count)) as workers:
            for start, raws in itertools.chain.from_iterable(map(_cut_to_size, jobs)):
                # Tensors need no decoding. They may lie on a GPU, and be overwritten when the next are fetched.
                is_decoded = any(isinstance(raw, Tensor) for raw in raws)
                while workers.is_full or (is_decoded and len(workers)):
                    yield self._checked(workers.get(), starts.popleft())
                if is_decoded:
                    yield self._checked(work(raws, self.reading), start)
                else:
                    workers.put(functools.partial(work, raws, self.reading))
                    starts.append(start)
            for start in starts:
                yield self._checked(workers.get(), start)

    def _jobs(self, wanted: list[range]) -> Iterator[Job]:
        assert isinstance(self.source, Source)
        job_spans = [job for span in wanted for job in spans(span, self.job_size)]
        return zip((span.start for span in job_spans), self.source.fetch_all(job_spans), strict=False)

    def _checked(self, decoded: Decoded, start: int) -> Decoded:
        """Number the failures by their place in the source, and raise unless they may be skipped."""
        failures = {start + offset: reason for offset, reason in decoded.failures.items()}
        if failures and not self.reading.skip_corrupt:
            position, reason = next(iter(failures.items()))
            raise InputError(
                f"{self.role}: the image {self.source.name(position)} cannot be read: {reason}. "
                "Remove it, or set skip_corrupt to leave such images out."
            )
        return decoded._replace(failures=failures)

    def original(self, position: int) -> Tensor | None:
        """One image (3, h, w) again, for a page; None if the source can no longer give it."""
        if isinstance(self.source, Stream):
            return None
        try:
            runs = decode(self.source.fetch(range(position, position + 1)), self.reading).runs
            return frame(runs[0].cpu(), self.reading.resize, self.reading.crop)[0] if runs else None
        except (OSError, GpucopyError):
            return None


def _cut_to_size(job: Job) -> Iterator[Job]:
    """Jobs were sized by the first image, so one that holds larger images is cut up."""
    start, raws = job
    pixels = sum(map(likely_pixels, raws))
    piece_size = len(raws) if pixels <= JOB_PIXELS else _power_of_two(len(raws) * JOB_PIXELS // pixels)
    for offset in range(0, len(raws), piece_size):
        piece = raws[offset : offset + piece_size]
        yield start, piece
        start += count_of(piece)


def _power_of_two(most: int) -> int:
    """Jobs of such sizes fill the backbone's batches evenly, so that none need be copied together."""
    return 1 << (max(1, most).bit_length() - 1)


def _stream_jobs(stream: Stream, span_size: int | None) -> Iterator[Job]:
    """A job for each of the stream's items, cut wherever a span ends."""
    position = 0
    for raws in stream:
        while count_of(raws):
            room = span_size - position % span_size if span_size else count_of(raws)
            taken, raws = _split(raws, room)
            yield position, taken
            position += count_of(taken)


def _split(raws: list[Raw], count: int) -> tuple[list[Raw], list[Raw]]:
    """The first `count` images, and the rest."""
    for index, raw in enumerate(raws):
        if count == 0:
            return raws[:index], raws[index:]
        if isinstance(raw, Tensor) and len(raw) > count:
            return [*raws[:index], raw[:count]], [raw[count:], *raws[index + 1 :]]
        count -= count_of([raw])
    return raws, []
