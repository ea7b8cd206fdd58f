"""What every backbone offers. A new one is a subclass in a file of its own, and a row in `table.BACKBONES`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gpucopy.errors import InputError
from gpucopy.hardware import network_dtype
from gpucopy.resize import resize
from gpucopy.settings import Precision


@dataclass(frozen=True)
class Request:
    """What the user asked of a backbone."""

    name: str
    weights: str | None  # a local file, in place of the download
    precision: Precision
    device: torch.device  # where the `Embedder` will move it

    def dtype(self) -> torch.dtype:
        """The floating-point type to compute in. "auto" is half precision where the hardware has it."""
        if self.precision == "int16":
            raise InputError("precision int16 is only for DINOv2 on an x86 CPU with AVX2")
        return network_dtype(self.device) if self.precision == "auto" else getattr(torch, self.precision)


class Backbone(nn.Module):
    """A network whose `forward` maps uint8 images (n, 3, *input_size) to float32 features (n, d).

    A subclass is built from a `Request`, and overrides the attributes that differ.
    """

    input_size: tuple[int, int] | None = None  # height and width; None takes images at their own size
    compute_dtype = torch.float32
    weights_digest = ""  # features from different weights are never compared, and never share a cache entry
    batch_size: int | None = None  # None suits the device
    has_patch_tokens = False
    has_logits = False
    features_are_thumbnails = False

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.name = request.name

    @property
    def precision(self) -> str:
        return str(self.compute_dtype).removeprefix("torch.")

    def resizer(self) -> Callable[[Tensor], Tensor]:
        """A picklable function from uint8 images (n, 3, h, w) to the input of `forward`. Loading workers call it."""
        if self.input_size is None:
            return _contiguous
        height, width = self.input_size
        return functools.partial(resize, height=height, width=width)

    def code_digest(self) -> str | None:
        """Of whatever the features depend on beyond the name, precision and weights. None forbids caching."""
        return ""

    def tokens(self, images: Tensor) -> Tensor:
        """With `has_patch_tokens`: float32 (n, 1 + patches, d), the features and then the patches by rows."""
        raise InputError(f"the backbone {self.name} has no patch tokens")

    def logits(self, features: Tensor) -> Tensor:
        """With `has_logits`: features (n, d) to class logits (n, classes)."""
        raise InputError(f"the backbone {self.name} has no classifier. The Inception Score needs backbone='inception'.")


def _contiguous(images: Tensor) -> Tensor:
    return images.contiguous()
