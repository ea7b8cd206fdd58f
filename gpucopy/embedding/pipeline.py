"""Embeds a whole source shard by shard: from the cache where it can, and shared among ranks."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from tqdm.auto import tqdm

from gpucopy import distributed
from gpucopy.backbones.embedder import Embedder
from gpucopy.embedding.batching import Shard, embed_jobs
from gpucopy.embedding.cache import Cache, cache_folder
from gpucopy.embedding.embedded import VARIANT_PREFIX, Embedded
from gpucopy.embedding.opening import open_role
from gpucopy.embedding.preparing import Preparation
from gpucopy.embedding.shares import gathered, join_tables
from gpucopy.embedding.spool import Spool, Spools
from gpucopy.errors import InputError
from gpucopy.features import check_features, place
from gpucopy.settings import DEFAULT_BACKBONE, Settings
from gpucopy.sources.decode import Decoded
from gpucopy.sources.reader import Reader, spans
from gpucopy.sources.source import Source
from gpucopy.sources.values import BitDepthError

SHARD = 512  # images; what an interrupted run loses at most


def make_embedder(backbone: str | nn.Module, settings: Settings) -> Embedder:
    if isinstance(backbone, Embedder):
        return backbone
    options = {name: value for name, value in vars(settings).items() if name in Embedder.OPTIONS}
    return Embedder(backbone, **options)


def embed(images: Any, backbone: str | nn.Module = DEFAULT_BACKBONE, **options: Any) -> Tensor:
    """The float32 features (n, d) of any source of images, in its order. `options` are those of `Settings`.

    They lie on the device that computed them, or on the CPU if they are too large for it.

    >>> import torch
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
    if isinstance(opened, Embedded):
        return opened
    return embed_reader(opened, make_embedder(backbone, settings), settings)


def embed_reader(reader: Reader, embedder: Embedder, settings: Settings) -> Embedded:
    """Each rank embeds a share, and gets the whole set."""
    return gathered(embed_divided(reader, embedder, settings))


def embed_divided(reader: Reader, embedder: Embedder, settings: Settings) -> Embedded:
    """Each rank embeds a share, and keeps only that.

    Only the features go to the device, if they fit. The rest stays on the host: on disk, if the source is cached.
    """
    while True:
        try:
            tensors, failures, spool_folder = _embed_share(reader, embedder, settings)
            break
        except BitDepthError as error:  # all of a set is scaled alike, so start again
            if reader.count is None:
                raise
            reader.raise_white_level(error)

    with distributed.failing_together():
        for prefix in "", VARIANT_PREFIX:
            if embedder.features_are_thumbnails and f"{prefix}thumbnails" in tensors:
                tensors[f"{prefix}features"] = _pixel_features(tensors[f"{prefix}thumbnails"], embedder, spool_folder)
            elif f"{prefix}features" in tensors:
                described = f"{reader.role}, embedded by {embedder.name} in {embedder.precision},"
                check_features(tensors[f"{prefix}features"], described)

    tables = join_tables(tensors, distributed.current())
    failures = {position: reason for part in distributed.gather_objects(failures) for position, reason in part.items()}
    if not tables:
        raise InputError(f"{reader.role} holds no image that can be read")
    features = tables["features"]
    tables["features"] = features.with_own(place(features.own, embedder.device))

    count = len(features) + len(failures)
    return Embedded.from_tensors(
        tables,
        reader.source.name,
        made_by=embedder.identity,
        skipped={reader.source.name(position): reason for position, reason in failures.items()},
        positions=[position for position in range(count) if position not in failures] if failures else None,
        size=None if reader.first is None else list(reader.first.shape[2:]),
        framing=[reader.reading.resize, reader.reading.crop],
        original_at=reader.original,
        spool_folder=spool_folder,
    )


def _pixel_features(thumbnails: Tensor, embedder: Embedder, spool_folder: Path | None) -> Tensor:
    """These take four times the thumbnails' room, so they are not cached."""
    spool = Spool(spool_folder)
    for part in thumbnails.split(SHARD):
        spool.append(embedder.network(part))
    return spool.finish()


def _embed_share(
    reader: Reader, embedder: Embedder, settings: Settings
) -> tuple[dict[str, Tensor], dict[int, str], Path | None]:
    """This rank's tensors and failures, and the folder that holds the tensors if they are kept on disk."""
    shard_spans = spans(range(reader.count or 0), SHARD)
    own_spans = shard_spans[distributed.share(len(shard_spans))]
    is_first_rank = distributed.rank() == 0
    is_only_rank = distributed.size() == 1
    total = None if reader.count is None else sum(map(len, own_spans))
    is_hidden = None if settings.progress and is_first_rank else True  # None hides it only off a terminal
    with (
        distributed.failing_together(),
        tqdm(total=total, desc=f"Embedding {reader.role}", unit=" images", disable=is_hidden) as bar,
    ):
        cache = _open_cache(reader, embedder, own_spans) if settings.cache else None
        if reader.count is None:
            shards = _stream_shards(reader, embedder)
        else:
            shards = _source_shards(reader, embedder, own_spans, cache)
        spool_folder = cache_folder() if cache else None
        spools = Spools(spool_folder)
        failures: dict[int, str] = {}
        with contextlib.closing(shards):
            # A stream cannot be split, so one rank reads it.
            for tensors, failed in shards if own_spans or is_first_rank else ():
                spools.append(tensors)
                failures |= failed
                bar.update(len(tensors.get("thumbnails", ())) + len(failed))
        if cache and is_only_rank:
            cache.prune()
        tensors = spools.finish()
    return tensors, failures, spool_folder


def _open_cache(reader: Reader, embedder: Embedder, own_spans: list[range]) -> Cache | None:
    """None if the source or the backbone cannot be identified."""
    source = reader.source
    if not isinstance(source, Source):
        return None
    # Stamped before reading: a file that changes meanwhile will not match next time.
    file_names = {span: Cache.file_name(span.start // SHARD, source.stamp(span)) for span in own_spans}
    backbone_key = embedder.cache_key if any(file_names.values()) else None
    if backbone_key is None:
        return None
    recipe = f"{backbone_key}:{embedder.device.type}:{dataclasses.replace(reader.reading, role='')}"
    return Cache(source.origin(), embedder.name, recipe, file_names)


def _prepared(reader: Reader, embedder: Embedder, wanted: list[range]) -> Generator[Decoded, None, None]:
    prepare = None if embedder.features_are_thumbnails else embedder.prepare
    return reader.decoded(wanted, Preparation(prepare, embedder.input_size, embedder.device), stream_span=SHARD)


def _source_shards(
    reader: Reader, embedder: Embedder, own_spans: list[range], cache: Cache | None
) -> Generator[Shard, None, None]:
    stored = {span for span in own_spans if cache and cache.holds(span)}
    missing = [span for span in own_spans if span not in stored]
    with contextlib.closing(_prepared(reader, embedder, missing)) as jobs:
        for span in own_spans:
            shard = cache.load(span) if cache and span in stored else None
            if shard is None:
                is_damaged = span in stored
                own_jobs = _prepared(reader, embedder, [span]) if is_damaged else _take(jobs, len(span))
                shard = embed_jobs(own_jobs, embedder)
                if cache:
                    cache.store(span, shard)
            yield shard


def _stream_shards(reader: Reader, embedder: Embedder) -> Generator[Shard, None, None]:
    with contextlib.closing(_prepared(reader, embedder, [])) as jobs:
        while any(shard := embed_jobs(_take(jobs, SHARD), embedder)):
            yield shard


def _take(jobs: Iterator[Decoded], image_count: int) -> Iterator[Decoded]:
    """The jobs that hold the next images. No job crosses from one shard to the next."""
    for job in jobs:
        yield job
        image_count -= len(job.variant_counts) + len(job.failures)
        if image_count == 0:
            return
