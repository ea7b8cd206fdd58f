"""Embeds a whole source shard by shard: from the cache where it can, and shared among ranks."""

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from gpucopy import distributed
from gpucopy.backbones.embedder import Embedder
from gpucopy.embedding import details
from gpucopy.embedding.cache import Cache
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.opening import open_role
from gpucopy.errors import InputError
from gpucopy.features import check_features, place
from gpucopy.hardware import exact_math, fits_on
from gpucopy.resize import frame, resize, thumbnails
from gpucopy.settings import DEFAULT_BACKBONE, Settings
from gpucopy.sources.decode import Decoded, Reading
from gpucopy.sources.reader import Reader, spans
from gpucopy.sources.source import Source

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
        mine, shards = None, _stream_shards(reader, embedder) if distributed.rank() == 0 else iter(())
    else:
        every = spans(range(reader.count), SHARD)
        numbers = range(len(every))[distributed.share(len(every))]
        mine = sum(len(every[number]) for number in numbers)
        shards = _source_shards(reader, embedder, every, numbers, settings.cache)
    quiet = None if settings.progress and distributed.rank() == 0 else True
    with (
        distributed.failing_together(),
        tqdm(total=mine, desc=f"Embedding {reader.role}", unit=" images", disable=quiet) as bar,
    ):
        tensors, failures = _collect(shards, mine, embedder.device, bar)

    tensors = distributed.gather_named(tensors, embedder.device)
    failures = {key: reason for part in distributed.gather_objects(failures) for key, reason in part.items()}
    if not tensors:
        raise InputError(f"{reader.role} holds no image that can be read")
    if embedder.name == "pixels":
        tensors["features"] = place(embedder.network(tensors["thumbnails"]), embedder.device)
    else:
        described = f"{reader.role}, embedded by {embedder.name} in {embedder.precision},"
        tensors["features"] = check_features(tensors["features"], described)
    count = len(tensors["features"]) + len(failures)
    return Embedded.from_tensors(
        tensors,
        reader.source.name,
        made_by=embedder.identity,
        skipped={reader.source.name(position): reason for position, reason in failures.items()},
        positions=[at for at in range(count) if at not in failures] if failures else None,
        size=None if reader.first is None else list(reader.first.shape[2:]),
        framing=[reader.reading.resize, reader.reading.crop],
        original_at=reader.original,
    )


def _collect(shards: Iterable[Shard], count: int | None, device: torch.device, bar: tqdm) -> Shard:
    """Join shards. With a known count they are written in place, so that memory never holds them twice."""
    parts: dict[str, list[Tensor]] = collections.defaultdict(list)
    whole: dict[str, Tensor] = {}
    filled: dict[str, int] = collections.defaultdict(int)
    failures: dict[int, str] = {}
    for tensors, failed in shards:
        failures |= failed
        bar.update(len(tensors.get("thumbnails", ())) + len(failed))
        for name, tensor in tensors.items():
            if count is None:
                parts[name].append(tensor.cpu())
                continue
            if name not in whole:
                home = device if fits_on(device, count * tensor[0].nbytes) else "cpu"
                whole[name] = tensor.new_empty((count, *tensor.shape[1:]), device=home)
            whole[name][filled[name] : filled[name] + len(tensor)] = tensor
            filled[name] += len(tensor)
    streamed = {name: place(torch.cat(pieces), device) for name, pieces in parts.items()}
    return streamed | {name: tensor[: filled[name]] for name, tensor in whole.items()}, failures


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
    parts: dict[str, list[Tensor]] = collections.defaultdict(list)
    waiting: list[Tensor] = []
    are_large: list[bool] = []  # of the waiting images
    failures: dict[int, str] = {}

    def keep(tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            parts[name].append(tensor)

    def run_waiting() -> None:
        if embedder.has_patch_tokens and any(are_large):
            tokens = embedder.run(waiting, tokens=True)
            keep({"features": tokens[:, 0].clone()} | details.describe_tokens(tokens[are_large, 1:]))
        else:
            keep({"features": embedder.run(waiting)})
        waiting.clear()
        are_large.clear()

    for job in jobs:  # the user's own code runs here, outside exact_math
        failures |= job.failures
        with exact_math():
            for run in job.runs:
                if run.ndim != 4:
                    raise InputError(f"{reading.role} mixes images and features")
                images = frame(_upload(run, embedder.device), reading.resize, reading.crop)
                sizes = torch.tensor([images.shape[2:]] * len(images), dtype=torch.int32, device=images.device)
                keep({"thumbnails": thumbnails(images), "sizes": sizes})
                if is_large := details.is_large(*images.shape[2:]):
                    keep(details.describe_luminance(resize(images, details.LUMINANCE_SIDE, details.LUMINANCE_SIDE)))
                while len(images) and embedder.name != "pixels":  # whose features are the thumbnails
                    piece, images = images.tensor_split([embedder.batch_size - len(are_large)])
                    waiting.append(embedder.prepare(piece))
                    are_large += [is_large] * len(piece)
                    if len(are_large) >= embedder.batch_size:
                        run_waiting()
    if waiting:
        with exact_math():
            run_waiting()
    return {name: torch.cat(tensors).contiguous() for name, tensors in parts.items()}, failures


def _upload(images: Tensor, device: torch.device) -> Tensor:
    """Always a copy, as the source may reuse its buffer. From pinned memory, the host need not wait for the GPU."""
    if device.type == "cuda" and not images.is_cuda:
        return torch.empty_like(images, pin_memory=True).copy_(images).to(device, non_blocking=True)
    return images.to(device, copy=True)
