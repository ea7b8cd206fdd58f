"""The one contract for all backbones: uint8 NCHW in, float32 features out."""

import itertools
from collections.abc import Callable
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from gpucopy.backbones import table
from gpucopy.backbones.dinov2 import DinoV2
from gpucopy.errors import InputError
from gpucopy.features import map_rows
from gpucopy.hardware import Device, exact_math, int16_pays, network_dtype, pick_device, runs_numba, tiling
from gpucopy.randomness import seeded
from gpucopy.settings import DEFAULT_BACKBONE, Precision, check_choice
from gpucopy.storage import PathLike


class Embedder(nn.Module):
    """Maps uint8 images (n, 3 or 1, h, w) of any size to float32 features (n, d) on its device.

    Args:
        backbone: "dinov2-small", "dinov2-base", "dinov2-large", "inception", "pixels", a timm model's name, or
            a module that maps float images (n, 3, h, w) in [0, 1], at their own size, to (n, d).
        weights: A local weights file, in place of the download.
        device: By default CUDA where there is one.
        precision: "auto" is int16 for DINOv2 on most x86 CPUs, else half precision where the hardware has it, else
            float32, as it always is for your own module.
        batch_size: Images per forward pass. It halves whenever CUDA runs out of memory.

    >>> Embedder("pixels")(torch.zeros(2, 3, 64, 48, dtype=torch.uint8)).shape
    torch.Size([2, 3072])
    """

    _anchor: Tensor

    def __init__(
        self,
        backbone: str | nn.Module = DEFAULT_BACKBONE,
        *,
        weights: PathLike | None = None,
        device: Device = None,
        precision: Precision = "auto",
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        check_choice("precision", precision, get_args(Precision))
        chosen = pick_device(device)
        self.is_named = isinstance(backbone, str)
        self.name = backbone if isinstance(backbone, str) else type(backbone).__name__
        self._dtype = _choose_dtype(backbone, precision, chosen)
        self.batch_size = batch_size or (512 if backbone == "pixels" else tiling(chosen).batch)
        if self._dtype == torch.int16 and not batch_size:  # each thread takes whole images
            self.batch_size = 4 * max(2, torch.get_num_threads())
        with seeded(0), exact_math():  # building a network draws random numbers
            built = table.build(backbone, str(weights) if weights else None, self._dtype)
        self.prepare, self.network, self._digest, self.input_size = built
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        self.to(chosen).requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def precision(self) -> str:
        was_moved = self._dtype == torch.int16 and not runs_numba(self.device)
        return "float32" if was_moved else str(self._dtype).removeprefix("torch.")

    @property
    def identity(self) -> dict[str, str]:
        return {"backbone": self.name, "precision": self.precision, "weights_digest": self._digest}

    @property
    def cache_key(self) -> str | None:
        """Everything about the backbone that its features depend on, or None if they must not be cached."""
        return str(self.identity) if self.is_named else None

    @property
    def features_are_thumbnails(self) -> bool:
        """Whether the features are just the 32 × 32 thumbnails' values, so that they need not be kept twice."""
        return isinstance(self.network, table.Pixels)

    def train(self, mode: bool = True) -> Self:
        """Stays in evaluation mode, even inside a model that trains."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves, but keeps its precision, even inside a model that is cast."""

        def move(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any) -> None:
        """Other weights get another identity, or the cache would serve the old features."""
        own = self.state_dict(prefix=prefix)
        loaded = table.digest({name: state_dict.get(name, own[name]) for name in own})
        if loaded != table.digest(own):
            self._digest = loaded
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    @exact_math()
    def forward(self, images: Tensor) -> Tensor:
        is_batch = isinstance(images, Tensor) and images.ndim == 4 and images.shape[1] in (1, 3) and len(images)
        if not is_batch or images.dtype != torch.uint8:
            raise InputError(
                f"an Embedder takes a uint8 tensor of shape (n, 3, h, w), not {getattr(images, 'dtype', type(images))} "
                f"of shape {tuple(getattr(images, 'shape', ()))}. gpucopy.embed takes other forms."
            )
        images = images.expand(-1, 3, -1, -1)
        return map_rows(lambda piece: self.run([self.prepare(piece.to(self.device))]), images, self.batch_size)

    @property
    def has_patch_tokens(self) -> bool:
        return isinstance(self.network, DinoV2)

    def run(self, prepared: list[Tensor], tokens: bool = False) -> Tensor:
        """The features (n, d) of images that `prepare` has resized. Call it under `exact_math`.

        With `tokens`, the result is (n, 1 + patches, d): each image's features, then its patch tokens.
        """
        network = self.network.tokens if tokens and isinstance(self.network, DinoV2) else self.network
        features = []
        for _, run in itertools.groupby(prepared, key=lambda images: images.shape[1:]):
            alike = list(run)
            images = alike[0] if len(alike) == 1 else torch.cat(alike)
            while len(images):
                try:
                    features.append(network(images[: self.batch_size]))
                    images = images[self.batch_size :]
                except torch.OutOfMemoryError:
                    if self.batch_size == 1:
                        raise
                    self.batch_size = max(1, min(self.batch_size, len(images)) // 2)
        if len({part.shape[1] for part in features}) > 1:
            raise InputError("the backbone's feature count depends on the image size; give resize and crop")
        return torch.cat(features)


def _choose_dtype(backbone: str | nn.Module, precision: Precision, device: torch.device) -> torch.dtype:
    if backbone == "pixels":
        return torch.float32
    is_dinov2 = isinstance(backbone, str) and backbone in table.DINOV2
    if precision == "int16" and not (is_dinov2 and runs_numba(device)):
        raise InputError("precision int16 is only for DINOv2 on an x86 CPU with AVX2")
    if precision != "auto":
        return getattr(torch, precision)
    if is_dinov2 and int16_pays(device):
        return torch.int16
    return network_dtype(device) if isinstance(backbone, str) else torch.float32
