"""What is compared of a set of images."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gpucopy.backbones.table import features_are_thumbnails
from gpucopy.copies.filters import blur
from gpucopy.embedding.details import Details, are_large, to_luminance
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.spool import Spool
from gpucopy.features import place
from gpucopy.hardware import tiling
from gpucopy.memory import in_batches

BLANK_RANGE = 16.0  # grey levels; blurred noise of σ = 8 on an even ground stays below it


@dataclass(frozen=True)
class ImageSet:
    """Rows are images. The tensors may lie on the host, and any but one of the first two may be missing."""

    features: Tensor | None  # (n, d)
    thumbnails: Tensor | None = None  # uint8 (n, 3, 32, 32)
    details: Details | None = None
    detail_rows: Tensor | None = None  # (n,): each image's row among the large images' details, or −1 if it is small
    spool_folder: Path | None = None  # where large tensors that are made from these may lie

    @classmethod
    def of(cls, embedded: Embedded, with_pictures: bool = True) -> "ImageSet":
        if embedded.thumbnails is None or not with_pictures:
            return cls(embedded.features)
        adds_nothing = embedded.made_by is not None and features_are_thumbnails(embedded.made_by["backbone"])
        features = None if adds_nothing else embedded.features
        if embedded.details is None or embedded.details.luminance is None:
            return cls(features, embedded.thumbnails, spool_folder=embedded.spool_folder)
        is_large = are_large(embedded.details.sizes.cpu())
        detail_rows = torch.where(is_large, is_large.cumsum(0) - 1, -1)
        return cls(features, embedded.thumbnails, embedded.details, detail_rows, embedded.spool_folder)

    @property
    def main_table(self) -> Tensor:
        """The thumbnails, or else the features."""
        table = self.features if self.thumbnails is None else self.thumbnails
        assert table is not None
        return table

    def __len__(self) -> int:
        return len(self.main_table)

    def __getitem__(self, rows: Tensor | slice) -> "ImageSet":
        """The large images' details are shared, not copied."""
        details = self.details and self.details._replace(sizes=take(self.details.sizes, rows))
        by_row = {name: getattr(self, name) for name in ("features", "thumbnails", "detail_rows")}
        chosen = {name: take(table, rows) for name, table in by_row.items() if table is not None}
        return dataclasses.replace(self, details=details, **chosen)

    def has(self, detail: str) -> bool:
        """Whether the large images have this field of `Details`."""
        return self.details is not None and getattr(self.details, detail) is not None

    def are_large(self, rows: Tensor) -> Tensor:
        if self.detail_rows is None:
            return torch.zeros_like(rows, dtype=torch.bool)
        return take(self.detail_rows, rows).to(rows.device) >= 0

    def detail(self, name: str, rows: Tensor) -> Tensor:
        """A field of `Details` for the large images in `rows`, as float32 on the device of `rows`."""
        assert self.detail_rows is not None
        return take(getattr(self.details, name), take(self.detail_rows, rows)).to(rows.device).float()

    def small_luminance(self, rows: Tensor) -> Tensor:
        """float32 (len(rows), 32, 32), on the device of `rows`."""
        assert self.thumbnails is not None
        return to_luminance(take(self.thumbnails, rows).to(rows.device))

    def aspect_ratios(self, rows: Tensor) -> Tensor:
        """Width over height."""
        assert self.details is not None
        height, width = take(self.details.sizes, rows).to(rows.device).float().unbind(1)
        return width / height

    def describe_thumbnails(self, describe: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
        """The descriptors of all images: on the device if they fit, and otherwise on the host or on disk."""
        spool = Spool(self.spool_folder)
        step = 8 * tiling(device).matched
        for rows in in_batches(lambda part: describe(self.main_table[part].to(device)), len(self), step):
            spool.append(rows)
        return place(spool.finish(), device)

    def are_blank(self, device: torch.device) -> Tensor:
        """bool (n,): the frames that show nothing but one even tone."""
        if self.thumbnails is None:
            return torch.zeros(len(self), dtype=torch.bool, device=device)

        blank = self.describe_thumbnails(lambda thumbnails: _is_even(to_luminance(thumbnails)), device).to(device)
        # A fine texture, or faint text, can vanish in a thumbnail.
        rows = blank.nonzero()[:, 0]
        for part in rows[self.are_large(rows)].split(8 * tiling(device).matched) if self.has("luminance") else ():
            blank[part] = _is_even(self.detail("luminance", part))
        return blank


def _is_even(luminance: Tensor) -> Tensor:
    smooth = blur(luminance, sigma=1.0).flatten(1)
    return smooth.amax(1) - smooth.amin(1) <= BLANK_RANGE


def take(table: Tensor, rows: Tensor | slice) -> Tensor:
    """Rows of a table that may lie on another device than their numbers."""
    return table[rows] if isinstance(rows, slice) else table.index_select(0, rows.to(table.device))
