"""Divides an embedded set among ranks, and puts it or some of its images together again. All are collectives."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gpucopy.distributed.ranks import Ranks
from gpucopy.distributed.sharded import Sharded
from gpucopy.embedding.embedded import Embedded, detail_rows_of
from gpucopy.embedding.spool import Spool


def join_tables(own: dict[str, Tensor], ranks: Ranks) -> dict[str, Sharded]:
    """A table for each name that any rank has. A rank without large images, say, has no luminance."""
    layouts: dict[str, tuple[torch.Size, torch.dtype]] = {}
    for each in ranks.gather_objects({name: (rows.shape[1:], rows.dtype) for name, rows in own.items()}):
        layouts |= each
    empty = {name: torch.empty((0, *shape), dtype=dtype, device="cpu") for name, (shape, dtype) in layouts.items()}
    return {name: Sharded.join(own.get(name, empty[name]), ranks) for name in layouts}


def divided(images: Embedded, ranks: Ranks) -> Embedded:
    """Of a set that every rank has whole, each keeps a view of its share. A divided set stays as it is."""
    if images.ranks.size == ranks.size:
        return images
    own = {name: rows[ranks.share(len(rows))] for name, rows in images.tensors().items()}
    return images.with_tables(join_tables(own, ranks))


def gathered(images: Embedded) -> Embedded:
    """The whole set on every rank: on the host, or on disk if its source is cached."""
    if images.ranks.size == 1:
        return images
    return images.with_tables({name: spooled(images.table(name), images.spool_folder) for name in images.tensors()})


def spooled(table: Sharded, folder: Path | None) -> Tensor:
    """`table.whole()`, but in a file in `folder` if it is large."""
    if table.ranks.size == 1:
        return table.own
    spool = Spool(folder)
    for block in table.blocks():
        spool.append(block)
    return spool.finish()


def for_showing(images: Embedded, positions: Iterable[int]) -> Embedded:
    """A set from which any one rank can get the pictures at these positions, without the others."""
    if images.ranks.size == 1:
        return images
    shown = sorted(set(positions))
    rows = torch.tensor(shown if images.positions is None else np.searchsorted(images.positions, shown)).long()
    by_image = [name for name in images.tensors() if name in ("features", "thumbnails")]
    taken: dict[str, Tensor] = {name: images.table(name).take(rows) for name in by_image}
    if images.details:
        sizes = images.table("sizes").whole()
        taken["sizes"] = sizes[rows]
        detail_rows = detail_rows_of(sizes)[rows]
        if images.details.luminance is not None:
            taken["luminance"] = images.table("luminance").take(detail_rows[detail_rows >= 0])
    return dataclasses.replace(images.with_tables(taken), positions=shown)
