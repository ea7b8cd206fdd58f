"""Opens and checks one role's source, then decodes it on worker threads, ahead of the forward pass."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gpucopy.errors import GpucopyError, InputError
from gpucopy.hardware import decoding_processes, usable_cores
from gpucopy.resize import frame
from gpucopy.sources.arrays import Array
from gpucopy.sources.decode import Decoded, Raw, Reading, check_fills, check_within, decode, likely_pixels
from gpucopy.sources.files import Files, Zip
from gpucopy.sources.objects import Items, Stream, count_of
from gpucopy.sources.source import Source

JOB_PIXELS, TINY = 2**21, 2**15


def spans(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


class Reader:
    def __init__(self, source: Source | Stream, reading: Reading) -> None:
        self.source, self.reading, self.role = source, reading, reading.role
        self.count = source.count if isinstance(source, Source) else None
        if self.count == 0:
            raise InputError(f"{self.role} holds no images" + (f": {source.path}" if source.path else ""))
        if source.is_reference_batch and self.role == "train":
            raise InputError(
                f"train: {source.path} is an ADM reference batch (it has mu and sigma). It holds only a sample of "
                "the training set, so most copies would be missed. Give the whole training set."
            )
        head = (
            source.head if isinstance(source, Stream) else source.fetch(range(min(source.count, source.job_size, 16)))
        )
        tensors = [raw for raw in head if isinstance(raw, Tensor)]
        self.holds_features = bool(tensors) and tensors[0].ndim == 2
        first = self._checked(decode(head[:1], reading), 0).runs
        self._pixels = max([run[:1].numel() // 3 for run in first] + [1])
        self.job_size = max(1, min(getattr(source, "job_size", 1), JOB_PIXELS // self._pixels))
        self.first: Tensor | None = None  # the first image
        if not self.holds_features:
            self._check_values(tensors)
            self.first = frame(first[0][:1].cpu(), reading.resize, reading.crop) if first else None

    def _check_values(self, head: list[Tensor]) -> None:
        """Arrays are checked whole; a Dataset or stream by its first images now, and by the rest as they come."""
        if not head or head[0].dtype == torch.uint8:
            return
        batches: Iterable[Any] = head
        if not isinstance(self.source, Items | Stream):
            batches = itertools.chain.from_iterable(self._fetch([range(self.source.count)]))
        ends = torch.stack(
            [torch.stack(torch.aminmax(raw.float())).cpu() for raw in batches if isinstance(raw, Tensor)]
        )
        least, most = float(ends[:, 0].min()), float(ends[:, 1].max())
        check_within(least, most, head[0].dtype, self.reading)
        if head[0].is_floating_point():
            check_fills(least, most, self.reading)

    def _fetch(self, wanted: list[range]) -> Iterator[list[Raw]]:
        if isinstance(self.source, Stream):
            return iter(self.source)
        return self.source.fetch_all(job for span in wanted for job in spans(span, self.job_size))

    def _checked(self, decoded: Decoded, start: int) -> Decoded:
        """Number the failures by their place in the source, and raise unless they may be skipped."""
        failures = {start + offset: reason for offset, reason in decoded.failures.items()}
        if failures and not self.reading.skip_corrupt:
            position, reason = next(iter(failures.items()))
            raise InputError(
                f"{self.role}: the image {self.source.name(position)} cannot be read: {reason}. "
                "Remove it, or set skip_corrupt to leave such images out."
            )
        return Decoded(decoded.runs, failures)

    def decoded(self, wanted: list[range]) -> Iterator[Decoded]:
        """The wanted spans in order, in jobs that never cross from one to the next. A stream is read whole."""
        jobs = [job for span in wanted for job in spans(span, self.job_size)]
        processes = self._processes_for(jobs)
        return self._in_processes(jobs, processes) if processes else self._in_threads(jobs)

    def _processes_for(self, jobs: list[range]) -> int:
        processes = decoding_processes(sum(map(len, jobs)), self._pixels)
        if not processes or not isinstance(self.source, Files | Zip):
            return 0
        # The first image may be the only small one.
        probes = (self.source.fetch(job[:1])[0] for job in jobs[:: -(-len(jobs) // 64)])
        return processes if max(map(likely_pixels, probes)) <= JOB_PIXELS // 4 else 0

    def _in_processes(self, jobs: list[range], processes: int) -> Iterator[Decoded]:
        source: Any = self.source
        if isinstance(source, Zip):
            source.close()  # or the workers would share one file position

        def work(job: Any) -> Any:
            runs, failures = decode(source.fetch(job), self.reading)
            return [run.numpy() for run in runs], failures  # tensors would need /dev/shm, which containers keep small

        forked: dict[str, Any] = {"num_workers": processes, "multiprocessing_context": "fork", "prefetch_factor": 8}
        loader: Any = DataLoader(cast(Any, jobs), None, collate_fn=work, generator=torch.Generator(), **forked)
        for job, (runs, failures) in zip(jobs, loader, strict=True):
            yield self._checked(Decoded(list(map(torch.from_numpy, runs)), failures), job.start)

    def _light_jobs(self, jobs: list[range]) -> Iterator[tuple[int, list[Raw]]]:
        """With their starts. Jobs were sized by the first image, so those of larger ones are cut up."""
        starts, seen = (job.start for job in jobs), 0
        for raws in self._fetch(jobs):
            seen, pixels = next(starts, seen), sum(map(likely_pixels, raws))
            for piece in spans(range(len(raws)), max(1, len(raws) * JOB_PIXELS // max(pixels, 1))):
                yield seen, (part := raws[piece.start : piece.stop])
                seen += count_of(part)

    def _in_threads(self, jobs: list[range]) -> Iterator[Decoded]:
        ahead: collections.deque[tuple[Future[Decoded], int]] = collections.deque()
        workers = min(usable_cores(), 16)
        with ThreadPoolExecutor(workers) as pool:
            for start, raws in self._light_jobs(jobs):
                # Tensors need no decoding, and a sampler may overwrite its batch once it is asked for the next.
                # Tiny images are decoded mostly in Python, which threads only slow down.
                if (isinstance(raws[0], Tensor) or likely_pixels(raws[0]) < TINY) and not ahead:
                    yield self._checked(decode(raws, self.reading), start)
                    continue
                ahead.append((pool.submit(decode, raws, self.reading), start))
                if len(ahead) > 2 * workers:
                    job, start = ahead.popleft()
                    yield self._checked(job.result(), start)
            for job, start in ahead:
                yield self._checked(job.result(), start)

    def read_features(self) -> Any:
        if isinstance(self.source, Array):
            return self.source.values
        runs = (run for job in self.decoded([range(self.count or 0)]) for run in job.runs)
        parts, whole, filled = [], None, 0
        for run in runs:
            whole = run.new_empty((self.count or 0, *run.shape[1:])) if whole is None else whole
            if run.shape[1:] != whole.shape[1:]:
                raise InputError(
                    f"{self.role} mixes rows of shapes {tuple(whole.shape[1:])} and {tuple(run.shape[1:])}"
                )
            if self.count is None:
                parts.append(run.clone())
            else:
                whole[filled : filled + len(run)] = run
            filled += len(run)
        return torch.cat(parts) if parts else whole

    def original(self, position: int) -> Tensor | None:
        """One image again, for a page; None if the source can no longer give it."""
        if isinstance(self.source, Stream):
            return None
        try:
            runs = decode(self.source.fetch(range(position, position + 1)), self.reading).runs
            return frame(runs[0].cpu(), self.reading.resize, self.reading.crop)[0] if runs else None
        except (OSError, GpucopyError):
            return None
