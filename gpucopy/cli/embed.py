"""The commands `embed` and `cache`."""

import shutil
from pathlib import Path

from gpucopy import distributed
from gpucopy.cli.common import Options, from_options, say, writable
from gpucopy.embedding import cache as feature_cache
from gpucopy.embedding.pipeline import embed_set
from gpucopy.errors import InputError
from gpucopy.settings import Settings


def embed(options: Options) -> int:
    out = options["out"]
    if out and not out.endswith(".safetensors"):
        raise InputError(f"--out must end in .safetensors, not {out!r}")
    if out:
        writable(str(Path(out).expanduser().parent))
    embedded = embed_set(options["images"], options["backbone"], from_options(Settings, options))
    if out and distributed.rank() == 0:
        embedded.save(out)
    skipped = f", and skipped {len(embedded.skipped):,}" if embedded.skipped else ""
    say(f"Embedded {len(embedded):,} images{skipped}.")
    return 0


def cache(options: Options) -> int:
    entries = feature_cache.entries()
    for entry in entries:
        say(f"{entry.size / 1e6:10,.1f} MB  {entry.backbone:<14} {entry.source}")
        if options["clear"]:
            shutil.rmtree(entry.folder)
    total = sum(entry.size for entry in entries) / 1e6
    say(f"{total:10,.1f} MB  {'cleared from' if options['clear'] else 'in'} {feature_cache.cache_folder()}")
    return 0
