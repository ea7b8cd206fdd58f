"""The feeding thread's share of embedding: move prepared images to the device, and run them in full batches."""

import collections
import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from gpucopy.backbones.embedder import Embedder
from gpucopy.embedding import details
from gpucopy.embedding.embedded import VARIANT_PREFIX
from gpucopy.embedding.preparing import Prepared, upload
from gpucopy.hardware import exact_math
from gpucopy.memory import is_out_of_memory
from gpucopy.sources.decode import Decoded, join

Shard = tuple[dict[str, Tensor], dict[int, str]]  # its tensors, and why images at some positions were skipped


def embed_jobs(jobs: Iterable[Decoded], embedder: Embedder) -> Shard:
    """Everything that is kept of the jobs' images, on the host, under the names of `Embedded.tensors`."""
    main, variants = _Batcher(embedder), _Batcher(embedder)
    variant_counts: list[int] = []
    failures: dict[int, str] = {}
    for job in jobs:  # the user's own code runs here, outside exact_math
        variant_counts += job.variant_counts
        failures |= job.failures
        main.add(job.runs)
        variants.add(job.variant_runs)
    if not variant_counts:
        return {}, failures
    tensors = main.finish()
    tensors["variant_counts"] = torch.tensor(variant_counts, dtype=torch.uint8, device="cpu")
    tensors |= {VARIANT_PREFIX + name: tensor for name, tensor in variants.finish().items()}
    return tensors, failures


class _Batcher:
    """Batches are cut by count alone, so every form of the same images gives the same batches."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._results: list[dict[str, Tensor]] = []
        self._waiting: collections.deque[tuple[Tensor, bool]] = collections.deque()  # images, and `is_input`
        self._are_large: list[bool] = []  # of each waiting image

    def add(self, runs: list[Prepared]) -> None:
        for run in runs:
            self._results.append(run.kept)
            if not self._embedder.features_are_thumbnails:
                self._waiting.append((run.images, run.is_input))
                self._are_large += run.are_large
        self._run_batches(leave_partial=True)

    def finish(self) -> dict[str, Tensor]:
        self._run_batches(leave_partial=False)
        by_name = collections.defaultdict(list)
        for result in self._results:
            for name, tensor in result.items():
                by_name[name].append(tensor.cpu())
        return {name: join(tensors) for name, tensors in by_name.items()}

    def _run_batches(self, leave_partial: bool) -> None:
        def is_ready() -> bool:
            return len(self._are_large) >= (self._embedder.batch_size if leave_partial else 1)

        if not is_ready():
            return
        with exact_math():
            while is_ready():
                count = min(self._embedder.batch_size, len(self._are_large))
                try:
                    self._results.append(self._run_first(count))
                except Exception as error:
                    if count == 1 or not is_out_of_memory(error):
                        raise
                    self._embedder.batch_size = min(self._embedder.batch_size, count // 2)
                else:
                    self._drop_first(count)

    def _run_first(self, count: int) -> dict[str, Tensor]:
        """The results for the first `count` waiting images, which stay waiting in case memory runs out."""
        embedder, are_large = self._embedder, self._are_large[:count]
        pieces = []
        for images, is_input in self._waiting:
            piece = upload(images[:count], embedder.device)
            pieces.append(piece if is_input else embedder.prepare(piece))
            count -= len(piece)
            if count == 0:
                break
        inputs = [join(list(alike)) for _, alike in itertools.groupby(pieces, key=lambda piece: piece.shape[1:])]
        if not (embedder.has_patch_tokens and any(are_large)):
            return {"features": embedder.run(inputs)}
        tokens = embedder.run(inputs, tokens=True)  # (n, 1 + patches, d)
        patch_tokens = tokens[:, 1:] if all(are_large) else tokens[are_large, 1:]  # a mask waits for the GPU
        return {"features": tokens[:, 0].clone()} | details.describe_tokens(patch_tokens)

    def _drop_first(self, count: int) -> None:
        del self._are_large[:count]
        while count > 0:
            images, is_input = self._waiting.popleft()
            if len(images) > count:
                self._waiting.appendleft((images[count:], is_input))
            count -= len(images)
