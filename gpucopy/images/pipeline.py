"""Embeds a whole source shard by shard: from the cache where it can, and shared among ranks."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from gpucopy import team
from gpucopy.errors import InputError
from gpucopy.features import check_features, place
from gpucopy.hardware import exact_math, fits_on
from gpucopy.images.cache import Cache
from gpucopy.images.decode import Decoded, Reading
from gpucopy.images.embedded import Embedded
from gpucopy.images.embedder import Embedder
from gpucopy.images.reader import Reader, open_role, spans
from gpucopy.images.resize import frame, thumbnails
from gpucopy.images.source import Source
from gpucopy.settings import DEFAULT_BACKBONE, Settings

SHARD = 512  # images; what an interrupted run loses at most

Shard = tuple[dict[str, Tensor], dict[int, str]]  # its tensors, and why images at some positions were skipped


def make_embedder(backbone: str | nn.Module, settings: Settings) -> Embedder:
    if isinstance(backbone, Embedder):
        return backbone
    options: dict[str, Any] = {
        name: getattr(settings, name) for name in ("weights", "device", "precision", "batch_size")
    }
    return Embedder(backbone, **options)


def embed(images: Any, backbone: str | nn.Module = DEFAULT_BACKBONE, **options: Any) -> Tensor:
    """The float32 features (n, d) of any source of images, in its order. `options` are those of `Settings`.

    They lie on the device that computed them, or on the CPU if they are too large for it.

    >>> embed(torch.rand(5, 3, 8, 8), backbone="pixels").shape
    torch.Size([5, 3072])
    """
    embedded = embed_set(images, backbone, Settings.from_options(options))
    if embedded.skipped:
        names = ", ".join(itertools.islice(embedded.skipped, 5))
        warnings.warn(f"{len(embedded.skipped)} corrupt images have no row, among them {names}", stacklevel=2)
    return embedded.features


def embed_set(images: Any, backbone: str | nn.Module, settings: Settings) -> Embedded:
    opened = open_role(images, "images", settings)
    return opened if isinstance(opened, Embedded) else embed_reader(opened, make_embedder(backbone, settings), settings)


def embed_reader(reader: Reader, embedder: Embedder, settings: Settings) -> Embedded:
    if reader.count is None:  # a stream cannot be split: one rank reads it
        mine, shards = None, _stream_shards(reader, embedder) if team.rank() == 0 else iter(())
    else:
        every = spans(range(reader.count), SHARD)
        numbers = range(len(every))[team.share(len(every))]
        mine = sum(len(every[number]) for number in numbers)
        shards = _source_shards(reader, embedder, every, numbers, settings.cache)
    quiet = None if settings.progress and team.rank() == 0 else True
    with (
        team.failing_together(),
        tqdm(total=mine, desc=f"Embedding {reader.role}", unit=" images", disable=quiet) as bar,
    ):
        tensors, failures = _collect(shards, mine, embedder.device, bar)

    nothing = torch.empty(0, device=embedder.device)
    small = team.gather(tensors.get("thumbnails", nothing))
    failures = {key: reason for part in team.gather_objects(failures) for key, reason in part.items()}
    if not len(small):
        raise InputError(f"{reader.role} holds no image that can be read")
    if embedder.name == "pixels":
        features = place(embedder.network(small), embedder.device)
    else:
        features = team.gather(tensors.get("features", nothing))
        features = check_features(features, f"{reader.role}, embedded by {embedder.name} in {embedder.precision},")
    positions = [at for at in range(len(small) + len(failures)) if at not in failures] if failures else None
    skipped = {reader.source.name(position): reason for position, reason in failures.items()}
    framing = [reader.reading.resize, reader.reading.crop]
    size = None if reader.first is None else list(reader.first.shape[2:])
    return Embedded(
        features, small, reader.source.name, embedder.identity, skipped, positions, size, framing, reader.original
    )


def _collect(shards: Iterable[Shard], count: int | None, device: torch.device, bar: tqdm) -> Shard:
    """Join shards. With a known count they are written in place, so that memory never holds them twice."""
    parts: list[dict[str, Tensor]] = []
    whole: dict[str, Tensor] = {}
    failures: dict[int, str] = {}
    filled = 0
    for tensors, failed in shards:
        failures |= failed
        rows = len(tensors.get("thumbnails", ()))
        bar.update(rows + len(failed))
        if rows and count is None:
            parts.append({name: tensor.cpu() if filled > 100_000 else tensor for name, tensor in tensors.items()})
        for name, tensor in tensors.items() if count else ():
            if name not in whole:
                home = device if fits_on(device, (count or 0) * tensor[0].nbytes) else "cpu"
                whole[name] = tensor.new_empty((count or 0, *tensor.shape[1:]), device=home)
            whole[name][filled : filled + rows] = tensor
        filled += rows
    for name in parts[0] if parts else ():
        whole[name] = place(torch.cat([part[name].to(parts[-1][name].device) for part in parts]), device)
    return {name: tensor[:filled] for name, tensor in whole.items()}, failures


def _source_shards(
    reader: Reader, embedder: Embedder, every: list[range], numbers: range, use_cache: bool
) -> Iterator[Shard]:
    source = reader.source
    assert isinstance(source, Source)
    # Stamped before reading: a file that changes meanwhile will not match next time.
    stamps = {n: source.stamp(every[n]) for n in numbers} if use_cache and embedder.is_named else {}
    cache = _cache_for(source, reader.reading, embedder) if any(stamps.values()) else None
    paths = {number: cache.path(number, stamp) for number, stamp in stamps.items() if cache and stamp}
    missing = {number for number in numbers if number not in paths or not paths[number].exists()}
    jobs = reader.decoded([every[number] for number in sorted(missing)])
    for number in numbers:
        if cache and number not in missing and (stored := cache.load(paths[number])):
            yield stored[0], dict(stored[1])
            continue
        own_jobs = jobs if number in missing else reader.decoded([every[number]])  # its file was damaged
        tensors, failures = _embed_shard(_next_images(own_jobs, len(every[number])), reader.reading, embedder)
        if cache and number in paths:
            cache.store(paths[number], tensors, list(failures.items()))
        yield tensors, failures
    next(jobs, None)  # lets its workers finish
    if cache and len(numbers) == len(every):
        cache.prune(set(paths.values()))


def _cache_for(source: Source, reading: Reading, embedder: Embedder) -> Cache:
    recipe = f"{embedder.identity}:{embedder.device.type}:{dataclasses.replace(reading, role='')}"
    return Cache(source.origin(), embedder.name, recipe)


def _next_images(jobs: Iterator[Decoded], count: int) -> Iterator[Decoded]:
    while count > 0:
        job = next(jobs)
        count -= sum(map(len, job.runs)) + len(job.failures)
        yield job


def _stream_shards(reader: Reader, embedder: Embedder) -> Iterator[Shard]:
    """Cut where a source's shards are cut, so that every form of the same images gives the same batches."""

    def numbered() -> Iterator[tuple[int, Decoded]]:
        seen = 0
        for job in reader.decoded([]):
            if job.failures:
                yield seen // SHARD, Decoded([], job.failures)
            for run in job.runs:
                while len(run):
                    piece, run = run.tensor_split([SHARD - seen % SHARD])
                    yield seen // SHARD, Decoded([piece], {})
                    seen += len(piece)

    for _, jobs in itertools.groupby(numbered(), key=lambda pair: pair[0]):
        yield _embed_shard((job for _, job in jobs), reader.reading, embedder)


def _embed_shard(jobs: Iterable[Decoded], reading: Reading, embedder: Embedder) -> Shard:
    """Images are resized as they arrive, so large ones never pile up, and go through in full batches."""
    parts: dict[str, list[Tensor]] = {"thumbnails": [], "features": []}
    waiting: list[Tensor] = []
    failures: dict[int, str] = {}
    for job in jobs:  # the user's own code runs here, outside exact_math
        failures |= job.failures
        with exact_math():
            for run in job.runs:
                if run.ndim != 4:
                    raise InputError(f"{reading.role} mixes images and features")
                images = frame(_upload(run, embedder.device), reading.resize, reading.crop)
                parts["thumbnails"].append(thumbnails(images))
                while len(images) and embedder.name != "pixels":  # whose features are the thumbnails
                    piece, images = images.tensor_split([embedder.batch_size - sum(map(len, waiting))])
                    waiting.append(embedder.prepare(piece))
                    if sum(map(len, waiting)) >= embedder.batch_size:
                        parts["features"].append(embedder.run(waiting))
                        waiting.clear()
    if waiting:
        with exact_math():
            parts["features"].append(embedder.run(waiting))
    return {name: torch.cat(tensors).contiguous() for name, tensors in parts.items() if tensors}, failures


def _upload(images: Tensor, device: torch.device) -> Tensor:
    """Always a copy, as the source may reuse its buffer. From pinned memory, the host need not wait for the GPU."""
    if device.type == "cuda" and not images.is_cuda:
        return torch.empty_like(images, pin_memory=True).copy_(images).to(device, non_blocking=True)
    return images.to(device, copy=True)
