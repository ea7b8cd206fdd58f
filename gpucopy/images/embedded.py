"""What is kept of a set of images once it is embedded, and its file format."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gpucopy.images.resize import thumbnails
from gpucopy.storage import PathLike, load_tensors, save_tensors

FORMAT, VERSION = "gpucopy-features", 1


@dataclass(frozen=True)
class Embedded:
    """Rows are images, in order. With `skipped` images, `positions` gives each row's place in the source."""

    features: Tensor
    thumbnails: Tensor | None  # uint8 (n, 3, 32, 32); None for ready-made features
    name_at: Callable[[int], str]  # by position in the source
    made_by: dict[str, str] | None = None  # the backbone, its precision and its weights' digest
    skipped: dict[str, str] = field(default_factory=dict)  # name: reason
    positions: list[int] | None = None
    size: list[int] | None = None  # the first image's height and width
    framing: list[int | None] | None = None  # the resize and crop that were applied
    original_at: Callable[[int], Tensor | None] = lambda position: None

    def __len__(self) -> int:
        return len(self.features)

    def position(self, row: int) -> int:
        return row if self.positions is None else self.positions[row]

    def name(self, row: int) -> str:
        return self.name_at(self.position(row))

    def picture(self, position: int) -> Tensor | None:
        """The image (3, h, w) from its source, if that still holds the one that was evaluated; else its thumbnail."""
        if self.thumbnails is None:
            return None
        thumbnail = self.thumbnails[bisect.bisect_left(self.positions, position) if self.positions else position].cpu()
        original = self.original_at(position)
        if original is None or (thumbnails(original[None])[0].float() - thumbnail).abs().mean() > 1:
            return thumbnail
        return original

    def pack(self, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = {"features": self.features, "thumbnails": self.thumbnails}
        details: dict[str, Any] = {"made_by": self.made_by, "skipped": self.skipped, "positions": self.positions}
        details |= {"size": self.size, "framing": self.framing}
        details["names"] = [self.name(row) for row in range(len(self))]
        return {prefix + name: tensor for name, tensor in tensors.items() if tensor is not None}, details

    @classmethod
    def unpack(cls, tensors: dict[str, Tensor], details: dict[str, Any], prefix: str = "") -> "Embedded":
        names, positions = details["names"], details["positions"]
        by_position = names if positions is None else dict(zip(positions, names, strict=True))
        features, small = tensors[f"{prefix}features"], tensors.get(f"{prefix}thumbnails")
        return cls(
            features,
            small,
            by_position.__getitem__,
            details["made_by"],
            details["skipped"],
            positions,
            details["size"],
            details["framing"],
        )

    def save(self, path: PathLike) -> None:
        save_tensors(path, FORMAT, VERSION, *self.pack())

    @classmethod
    def load(cls, path: PathLike) -> "Embedded":
        return cls.unpack(*load_tensors(path, FORMAT, VERSION))
