"""The jobs of tests/test_sharding.py. Each runs on real processes that share it, and in one process by itself."""

import dataclasses
import re
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.nn.functional import unfold

import gpucopy
from gpucopy import distributed
from gpucopy.callback import closest_pairs_grid
from gpucopy.copies import verification
from gpucopy.distributed.sharded import Sharded
from gpucopy.embedding.details import describe_tokens
from gpucopy.embedding.pipeline import embed_set
from gpucopy.search.merging import ShardedIndex
from gpucopy.stats import kmeans
from tests.images import cut_outs, scenes

CPU = torch.device("cpu")


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def outcome(result):
    """What is stored of a report or of duplicates, and the pictures on its page."""
    page = result.to_html()
    pictures = re.findall(r"data:image/(?:png|jpeg)[^\"')]+", page)
    stored = result.to_dict() if isinstance(result, gpucopy.Report) else [result.clusters, result.kept, result.names]
    return {"stored": stored, "pictures": pictures}


def evaluate(generated, **options):
    reference = gpucopy.Reference(device="cpu", progress=False, **options)
    held = {name: len(rows) for name, rows in reference.train.tensors().items()}
    return reference, outcome(reference.evaluate(generated)) | {"held": held}


def search():
    """Few different values, so that most neighbours tie, in a table whose rows are dealt out at random."""
    table, queries = normal(60, 3).round(), normal(25, 3, seed=1).round()
    ranks = distributed.current()
    holders = torch.randint(ranks.size, (60,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    sharded = Sharded(table[holders == ranks.rank], holders, ranks)
    for wanted in torch.arange(7 * ranks.rank).remainder(5) * 11, torch.arange(60).flip(0):
        assert torch.equal(sharded.take(wanted), table[wanted])
        assert torch.equal(sharded.select(wanted[:0]).whole(), table[:0])
    assert torch.equal(sharded.select(wanted).whole(), table[wanted])
    with patch("gpucopy.distributed.sharded.BLOCK_VALUES", 100):
        index = ShardedIndex(sharded, "auto", CPU)
        found = [*index.search(queries, 50), *index.search(sharded, 4)]
    expected = [*gpucopy.knn(queries, table, 50, device=CPU), *gpucopy.knn(table, table, 4, device=CPU)]
    return [torch.equal(ours.to(theirs.dtype), theirs) for ours, theirs in zip(found, expected, strict=True)]


def features():
    """With repeats across the shares, every quality metric, and a rank that runs out of memory in a k-means step."""
    train, heldout, generated = (normal(1200, 24) * torch.linspace(2, 0.5, 24)).split([800, 200, 200])
    train[700:] = train[:100]
    generated[:20] = train[::40] + 0.001
    cell_sums, failures = kmeans.cell_sums, [MemoryError()] * distributed.rank()

    def short_of_memory(parts, centres):
        if len(centres) == 1 and failures:
            raise failures.pop()
        return cell_sums(parts, centres)

    with patch.object(kmeans, "cell_sums", short_of_memory):
        return evaluate(generated, train=train, heldout=heldout, pca_dim=8, quality=True)[1]


def few_dimensions():
    """The ball rule finds these copies."""
    train, heldout, generated = normal(1400, 2).split([600, 300, 500])
    generated[:200] = train[[5, 595]].repeat(100, 1) + 0.002 * normal(200, 2, seed=1)
    return evaluate(generated, train=train, heldout=heldout)[1]


def on_one_rank():
    """A set that is smaller than a shard leaves the other ranks with no image."""
    train, heldout, generated = np.split(scenes(140), [60, 100])
    generated[:5] = train[10:15]
    options = {"backbone": nn.AdaptiveAvgPool2d(2), "pca_dim": 4, "quality": True}
    return evaluate(generated, train=train, heldout=heldout, **options)[1]


def files():
    """Small, transparent, corrupt and large files. Only the last share has large ones, and both have duplicates."""
    small, large, transparent = scenes(70), scenes(9, side=96, seed=1), cut_outs(4, seed=2)
    mirrored = [image[:, ::-1] for image in (small[3], small[4], large[0])]
    train = [*transparent[:2], *small[:40], *transparent[2:], *large[:6], *mirrored, small[5]]
    folder = Path("train")
    if distributed.rank() == 0:
        folder.mkdir(exist_ok=True)
        (folder / "007b.png").write_bytes(b"corrupt")
        for number, image in enumerate(train):
            Image.fromarray(image.copy()).save(folder / f"{number:03}.png")
    distributed.wait_for_all()

    generated = [*small[30:50], *large[4:], *transparent[[0, 3], :, :, :3]]
    verify_block, failures = verification._verify_block, [MemoryError()] * distributed.rank()

    def short_of_memory(queries, real, rows, *candidates):
        if len(rows) > 1 and failures:
            raise failures.pop()
        return verify_block(queries, real, rows, *candidates)

    with patch("gpucopy.embedding.pipeline.SHARD", 7), patch.object(verification, "_verify_block", short_of_memory):
        heldout = [*small[50:], small[20], large[1]]
        options = {"backbone": "pixels", "skip_corrupt": True, "pca_dim": None}
        reference, result = evaluate(generated, train=folder, heldout=heldout, **options)
    saved = Path(f"reference-{distributed.rank()}.safetensors")
    reference.save(saved)
    grid = closest_pairs_grid(reference.evaluate(generated[:3]))
    duplicates = outcome(reference.find_duplicates())
    return result | {"duplicates": duplicates, "saved": saved.read_bytes(), "grid": grid.tolist()}


def with_patches(images):
    """As a backbone with patch tokens would embed them. Here a token is a random projection of the patch."""
    with distributed.together(False):
        embedded = embed_set(images, nn.AdaptiveAvgPool2d(4), gpucopy.Settings(device="cpu", progress=False))
    patches = unfold(embedded.details.luminance[:, None].float() - 128, 6, stride=6).mT
    details = embedded.details._replace(**describe_tokens(patches @ normal(36, 256)))
    return dataclasses.replace(embedded, details=details, original_at=lambda position: None)


def regions():
    """Crops and pasted parts, from a set that every rank has whole, and whose originals are gone."""
    train, generated = np.split(scenes(20, side=96), [16])
    generated[0] = np.array(Image.fromarray(train[2, 20:, 20:]).resize((96, 96)))
    generated[1, :60, :60] = train[13, :60, :60]
    return evaluate(with_patches(generated), train=with_patches(train), audit_train=False)[1]


JOBS = search, features, few_dimensions, on_one_rank, files, regions

if __name__ == "__main__":
    rank, size = map(int, sys.argv[1:])
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store", timedelta(seconds=300), world_size=size, rank=rank)
    with distributed.together(group=dist.group.WORLD):
        torch.save({job.__name__: job() for job in JOBS}, f"{rank}.pt")
    dist.destroy_process_group()
