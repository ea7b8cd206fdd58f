"""What is compared of a set of images."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from gpucopy.backbones.table import features_are_thumbnails
from gpucopy.copies.filters import blur
from gpucopy.distributed.ranks import Ranks
from gpucopy.distributed.sharded import Sharded
from gpucopy.embedding.details import Details, to_luminance
from gpucopy.embedding.embedded import Embedded, detail_rows_of
from gpucopy.embedding.spool import Spool
from gpucopy.features import place
from gpucopy.hardware import tiling
from gpucopy.memory import in_batches

BLANK_RANGE = 24.0  # grey levels; blurred noise of σ = 8 on an even ground stays below it


@dataclass(frozen=True)
class ImageSet:
    """Rows are images. The tables may lie on the host, and any but one of the first two may be missing.

    In a set that is divided among ranks, whatever reads the pictures of given rows is a collective.
    """

    features: Sharded | None  # (n, d)
    thumbnails: Sharded | None = None  # uint8 (n, 3, 32, 32)
    details: dict[str, Sharded] = field(default_factory=dict)  # the fields of `Details` for large images, by name
    sizes: Tensor | None = None  # (n, 2), whole on every rank; only with details
    detail_rows: Tensor | None = None  # (n,), likewise: each image's row among the details, or −1 if it is small
    spool_folder: Path | None = None  # where large tensors that are made from these may lie

    @classmethod
    def of(cls, embedded: Embedded, with_pictures: bool = True) -> "ImageSet":
        """Collective."""
        if embedded.thumbnails is None or not with_pictures:
            return cls(embedded.table("features"))
        adds_nothing = embedded.made_by is not None and features_are_thumbnails(embedded.made_by["backbone"])
        features, thumbnails = None if adds_nothing else embedded.table("features"), embedded.table("thumbnails")
        details = {name: embedded.table(name) for name in Details._fields if name in embedded.tensors()}
        if "luminance" not in details:
            return cls(features, thumbnails, spool_folder=embedded.spool_folder)
        sizes = details.pop("sizes").whole().cpu()
        return cls(features, thumbnails, details, sizes, detail_rows_of(sizes), embedded.spool_folder)

    @property
    def main_table(self) -> Sharded:
        """The thumbnails, or else the features."""
        table = self.features if self.thumbnails is None else self.thumbnails
        assert table is not None
        return table

    @property
    def ranks(self) -> Ranks:
        return self.main_table.ranks

    def __len__(self) -> int:
        return len(self.main_table)

    def __getitem__(self, rows: Tensor) -> "ImageSet":
        """Each image stays on its rank. The large images' details are shared, not copied."""
        return dataclasses.replace(
            self,
            features=None if self.features is None else self.features.select(rows),
            thumbnails=None if self.thumbnails is None else self.thumbnails.select(rows),
            sizes=None if self.sizes is None else self.sizes[rows.cpu()],
            detail_rows=None if self.detail_rows is None else self.detail_rows[rows.cpu()],
        )

    def fetch_pictures(self, rows: Tensor) -> "ImageSet":
        """Collective: these images, without their features, as a set that this rank holds alone."""
        thumbnails = Sharded.of(self.main_table.take(rows))
        if self.sizes is None or self.detail_rows is None:
            return ImageSet(None, thumbnails)
        sizes, detail_rows = self.sizes[rows.cpu()], self.detail_rows[rows.cpu()]
        large = detail_rows[detail_rows >= 0]
        details = {name: Sharded.of(table.take(large)) for name, table in self.details.items()}
        return ImageSet(None, thumbnails, details, sizes, detail_rows_of(sizes))

    def has(self, detail: str) -> bool:
        """Whether the large images have this field of `Details`."""
        return detail in self.details

    def are_large(self, rows: Tensor) -> Tensor:
        if self.detail_rows is None:
            return torch.zeros_like(rows, dtype=torch.bool)
        return self.detail_rows[rows.cpu()].to(rows.device) >= 0

    def detail(self, name: str, rows: Tensor) -> Tensor:
        """A field of `Details` for the large images in `rows`, as float32 on the device of `rows`."""
        assert self.detail_rows is not None
        return self.details[name].take(self.detail_rows[rows.cpu()]).to(rows.device).float()

    def small_colours(self, rows: Tensor) -> Tensor:
        """float32 (len(rows), 3, 32, 32), on the device of `rows`."""
        assert self.thumbnails is not None
        return self.thumbnails.take(rows).to(rows.device).float()

    def small_luminance(self, rows: Tensor) -> Tensor:
        return to_luminance(self.small_colours(rows))

    def aspect_ratios(self, rows: Tensor) -> Tensor:
        """Width over height."""
        assert self.sizes is not None
        height, width = self.sizes[rows.cpu()].to(rows.device).float().unbind(1)
        return width / height

    def describe_thumbnails(self, describe: Callable[[Tensor], Tensor], device: torch.device) -> Sharded:
        """Each rank keeps its own images' descriptors: on the device if they fit, or else on the host or on disk."""
        own = self.main_table.own
        of_one_image = describe(torch.zeros((1, *own.shape[1:]), dtype=own.dtype, device=device))
        spool = Spool(self.spool_folder)
        spool.append(of_one_image[:0])  # the shape and type, for a rank that holds no image
        step = 8 * tiling(device).matched
        for rows in in_batches(lambda part: describe(own[part].to(device)), len(own), step):
            spool.append(rows)
        return self.main_table.with_own(place(spool.finish(), device), rows_each=len(of_one_image))

    def are_blank(self, device: torch.device) -> Tensor:
        """Collective. bool (n,): the frames that show nothing but one even tone."""
        if self.thumbnails is None:
            return torch.zeros(len(self), dtype=torch.bool, device=device)

        blank = self.describe_thumbnails(smooth_range, device).whole().to(device) <= BLANK_RANGE
        # A fine texture, or faint text, can vanish in a thumbnail.
        rows = blank.nonzero()[:, 0]
        for part in rows[self.are_large(rows)].split(8 * tiling(device).matched) if self.has("luminance") else ():
            blank[part] = smooth_range(self.detail("luminance", part)[:, None]) <= BLANK_RANGE
        return blank


def smooth_range(images: Tensor) -> Tensor:
    """(n,): from darkest to lightest after a slight blur, in the channel of (n, c, s, s) where that is farthest."""
    smooth = blur(images.float(), sigma=1.0).flatten(2)
    return (smooth.amax(2) - smooth.amin(2)).amax(1)
