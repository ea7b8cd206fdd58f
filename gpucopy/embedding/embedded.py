"""What is kept of a set of images once it is embedded, and its file format."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from gpucopy.embedding.details import Details
from gpucopy.resize import thumbnails
from gpucopy.storage import PathLike, load_tensors, save_tensors

FORMAT, VERSION = "gpucopy-features", 2  # version 1 has no `Details`
_STORED_FIELDS = ("made_by", "skipped", "positions", "size", "framing")


class Draw(NamedTuple):
    """How to draw a sample again: seed torch with `seed`, ask for `batch_size` samples, and take one."""

    seed: int
    batch_size: int
    batch_position: int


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
    details: Details | None = None
    draws: list[Draw] | None = None  # by position, for samples that gpucopy drew itself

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

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor by name. Those of consecutive sets of images can be concatenated name by name."""
        every = {"features": self.features, "thumbnails": self.thumbnails}
        every |= self.details._asdict() if self.details else {}
        return {name: tensor for name, tensor in every.items() if tensor is not None}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], name_at: Callable[[int], str], **fields: Any) -> "Embedded":
        """The inverse of `tensors`."""
        kept = {name: tensors[name] for name in Details._fields if name in tensors}
        details = Details(**kept) if kept else None
        return cls(tensors["features"], tensors.get("thumbnails"), name_at, details=details, **fields)

    def pack(self, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
        header = {name: getattr(self, name) for name in _STORED_FIELDS}
        header["names"] = [self.name(row) for row in range(len(self))]
        return {prefix + name: tensor for name, tensor in self.tensors().items()}, header

    @classmethod
    def unpack(cls, tensors: dict[str, Tensor], header: dict[str, Any], prefix: str = "") -> "Embedded":
        names, positions = header["names"], header["positions"]
        by_position = names if positions is None else dict(zip(positions, names, strict=True))
        own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        return cls.from_tensors(own, by_position.__getitem__, **{name: header[name] for name in _STORED_FIELDS})

    def save(self, path: PathLike) -> None:
        save_tensors(path, FORMAT, VERSION, *self.pack())

    @classmethod
    def load(cls, path: PathLike) -> "Embedded":
        return cls.unpack(*load_tensors(path, FORMAT, VERSION))
