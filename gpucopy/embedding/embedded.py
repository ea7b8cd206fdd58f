"""What is kept of a set of images once it is embedded, and its file format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpucopy.distributed.ranks import ALONE, Ranks
from gpucopy.distributed.sharded import Sharded, Table
from gpucopy.embedding.details import Details, are_large
from gpucopy.embedding.spool import Spools
from gpucopy.resize import thumbnails
from gpucopy.storage import PathLike, load_tensors, save_tensors

FORMAT, VERSION = "gpucopy-features", 2  # version 1 has no `Details` and no variants
VARIANT_PREFIX = "variants."
SAME_THUMBNAIL = 4  # grey levels on average; shrinking in steps moves a thumbnail of sharp print by about two
_STORED_FIELDS = ("made_by", "skipped", "positions", "size", "framing")


class Draw(NamedTuple):
    """How to draw a sample again: seed torch with `seed`, ask for `batch_size` samples, and take one."""

    seed: int
    batch_size: int
    batch_position: int


@dataclass(frozen=True)
class Embedded:
    """Rows are images, in order. With `skipped` images, `positions` gives each row's place in the source.

    A transparent or EXIF-rotated image also has variants: the other ways in which a trainer may have seen it.

    If several `ranks` share the set, its tensors hold only this rank's rows, and `table` leads to the others. Its
    length, names and positions are those of the whole set. `picture` and `pack` need a whole set: see shares.py.
    """

    features: Tensor  # (n, d)
    thumbnails: Tensor | None  # uint8 (n, 3, 32, 32); None for ready-made features
    name_at: Callable[[int], str]  # by position in the source
    made_by: dict[str, str] | None = None  # the backbone, its precision and its weights' digest
    skipped: dict[str, str] = field(default_factory=dict)  # name: reason
    positions: list[int] | None = None
    size: list[int] | None = None  # the first image's height and width
    framing: list[int | None] | None = None  # the resize and crop that were applied
    original_at: Callable[[int], Tensor | None] = lambda position: None
    details: Details | None = None
    draws: list[Draw] | None = None  # by position, for samples that gpucopy drew itself
    variant_counts: Tensor | None = None  # uint8 (n,)
    variants: dict[str, Tensor] = field(default_factory=dict)  # their features, thumbnails and details, by name
    spool_folder: Path | None = None  # where large tensors that are made from these may lie
    ranks: Ranks = ALONE
    holders: dict[str, Tensor] = field(default_factory=dict)  # by name, as in `Sharded`; empty for a whole set

    def __len__(self) -> int:
        return len(self.holders.get("features", self.features))

    def table(self, name: str) -> Sharded:
        """One of `tensors`, with its rows on all ranks."""
        own = self.tensors()[name]
        return Sharded(own, self.holders[name], self.ranks) if self.holders else Sharded.of(own)

    def position(self, row: int) -> int:
        return row if self.positions is None else self.positions[row]

    def name(self, row: int) -> str:
        return self.name_at(self.position(row))

    def picture(self, position: int) -> Tensor | None:
        """The image (3, h, w) from its source, if that still holds the one that was evaluated; else its thumbnail."""
        if self.thumbnails is None:
            return None
        row = position if self.positions is None else self.positions.index(position)
        thumbnail = self.thumbnails[row].cpu()
        original = self.original_at(position)
        if original is None:
            return thumbnail
        difference = thumbnails(original[None])[0].float() - thumbnail
        return original if difference.abs().mean() <= SAME_THUMBNAIL else thumbnail

    def with_variants(self) -> tuple["Embedded", Tensor]:
        """The images and then their variants as one set to search, and the image (rows,) that each row shows."""
        images = torch.arange(len(self), device="cpu")
        if not self.variants or self.variant_counts is None:
            return self, images
        variant_counts = self.table("variant_counts").whole().cpu().long()
        owners = torch.cat([images, images.repeat_interleave(variant_counts)])
        spools = Spools(self.spool_folder)
        spools.append(self._main_tensors())
        spools.append(self.variants)
        tables = {}
        for name, own in spools.finish().items():
            parts = [self.table(each).holders for each in (name, VARIANT_PREFIX + name) if each in self.tensors()]
            tables[name] = Sharded(own, torch.cat(parts), self.ranks)
        return replace(self.with_tables(tables), positions=list(map(self.position, owners.tolist()))), owners

    def with_tables(self, tables: Mapping[str, Table]) -> "Embedded":
        """The same set with other tensors."""
        fields = {name: getattr(self, name) for name in (*_STORED_FIELDS, "original_at", "draws", "spool_folder")}
        return self.from_tensors(tables, self.name_at, **fields)

    def _main_tensors(self) -> dict[str, Tensor]:
        every = {"features": self.features, "thumbnails": self.thumbnails}
        every |= self.details._asdict() if self.details else {}
        return {name: tensor for name, tensor in every.items() if tensor is not None}

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor by name. Those of consecutive sets of images can be concatenated name by name."""
        every = self._main_tensors()
        if self.variant_counts is not None:
            every["variant_counts"] = self.variant_counts
        return every | {VARIANT_PREFIX + name: tensor for name, tensor in self.variants.items()}

    @classmethod
    def from_tensors(cls, tables: Mapping[str, Table], name_at: Callable[[int], str], **fields: Any) -> "Embedded":
        """The inverse of `tensors`, or of `table` for every name."""
        tensors = {name: Sharded.of(table).own for name, table in tables.items()}
        ranks = Sharded.of(tables["features"]).ranks
        if ranks.size > 1:
            fields |= {"ranks": ranks, "holders": {name: Sharded.of(table).holders for name, table in tables.items()}}
        details = {name: tensors[name] for name in Details._fields if name in tensors}
        return cls(
            tensors["features"],
            tensors.get("thumbnails"),
            name_at,
            details=Details(**details) if details else None,
            variant_counts=tensors.get("variant_counts"),
            variants=_under(VARIANT_PREFIX, tensors),
            **fields,
        )

    def pack(self, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors, and a header for JSON. With a `prefix`, several sets can share a file."""
        header = {name: getattr(self, name) for name in _STORED_FIELDS}
        header["names"] = [self.name(row) for row in range(len(self))]
        return {prefix + name: tensor for name, tensor in self.tensors().items()}, header

    @classmethod
    def unpack(
        cls, tensors: Mapping[str, Table], header: dict[str, Any], prefix: str = "", spool_folder: Path | None = None
    ) -> "Embedded":
        names, positions = header["names"], header["positions"]
        by_position = names if positions is None else dict(zip(positions, names, strict=True))
        fields = {name: header[name] for name in _STORED_FIELDS}
        return cls.from_tensors(_under(prefix, tensors), by_position.__getitem__, spool_folder=spool_folder, **fields)

    def save(self, path: PathLike) -> None:
        save_tensors(path, FORMAT, VERSION, *self.pack())

    @classmethod
    def load(cls, path: PathLike, spool_folder: Path | None = None) -> "Embedded":
        tensors, header = load_tensors(path, FORMAT, VERSION)
        return cls.unpack(tensors, header, spool_folder=spool_folder)


def detail_rows_of(sizes: Tensor) -> Tensor:
    """(n,), on the host: each image's row among the large images' details, or −1 if it is small."""
    is_large = are_large(sizes.cpu())
    return torch.where(is_large, is_large.cumsum(0) - 1, -1)


def _under(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
