"""The one contract for all backbones: uint8 NCHW in, float32 features out."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from gpucopy.backbones import table
from gpucopy.backbones.base import Request
from gpucopy.backbones.external import Preprocessing
from gpucopy.backbones.weights import digest
from gpucopy.errors import InputError
from gpucopy.features import map_rows
from gpucopy.hardware import Device, exact_math, pick_device, tiling
from gpucopy.memory import in_batches, is_out_of_memory
from gpucopy.randomness import seeded
from gpucopy.settings import DEFAULT_BACKBONE, Precision, check_choice
from gpucopy.storage import PathLike

INPUT_OPTIONS = ("input_size", "input_channels", "input_mean", "input_std")


class Embedder(nn.Module):
    """Maps uint8 images (n, 3 or 1, h, w) of any size to float32 features (n, d) on its device.

    Args:
        backbone: "dinov2-small", "dinov2-base", "dinov2-large", "inception", "pixels" or a timm model's name. Or
            your own: a module, or the path of a TorchScript file, that maps float images (n, 3, h, w) to (n, d).
        weights: A local weights file, in place of the download.
        device: By default CUDA where there is one.
        precision: "auto" is int16 for DINOv2 on most x86 CPUs, else half precision where the hardware has it, else
            float32, as it always is for your own backbone.
        batch_size: Images per forward pass. It halves whenever memory runs out.
        input_size: The side, or height and width, that your own backbone takes. By default images keep their size.
        input_channels: 1 if your own backbone takes grey images. By default it gets 3.
        input_mean: Subtracted from images in [0, 1] for your own backbone: one number, or one for each channel.
        input_std: What they are then divided by.

    >>> Embedder("pixels")(torch.zeros(2, 3, 64, 48, dtype=torch.uint8)).shape
    torch.Size([2, 3072])
    """

    OPTIONS = ("weights", "device", "precision", "batch_size", *INPUT_OPTIONS)

    _anchor: Tensor  # empty; it follows the module between devices, also where the backbone has no weights

    def __init__(
        self,
        backbone: str | PathLike | nn.Module = DEFAULT_BACKBONE,
        *,
        weights: PathLike | None = None,
        device: Device = None,
        precision: Precision = "auto",
        batch_size: int | None = None,
        input_size: int | Sequence[int] | None = None,
        input_channels: int | None = None,
        input_mean: float | Sequence[float] | None = None,
        input_std: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        check_choice("precision", precision, get_args(Precision))
        preprocessing = Preprocessing.from_options(input_size, input_channels, input_mean, input_std)
        self.name = table.name_of(backbone)
        request = Request(self.name, str(weights) if weights else None, precision, pick_device(device))
        with seeded(0), exact_math():  # building a network draws random numbers
            self.network = table.build(backbone, request, preprocessing)
        self.input_size = self.network.input_size
        self.prepare = self.network.resizer()
        self.batch_size = batch_size or self.network.batch_size or tiling(request.device).batch
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        self.register_load_state_dict_pre_hook(Embedder._note_new_weights)
        self.to(request.device).requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def precision(self) -> str:
        return self.network.precision

    @property
    def identity(self) -> dict[str, str]:
        """What saved features record, so that those of different backbones are never compared."""
        return {"backbone": self.name, "precision": self.precision, "weights_digest": self.network.weights_digest}

    @property
    def cache_key(self) -> str | None:
        """Everything about the backbone that its features depend on, or None if they must not be cached.

        For a user's module it takes some tenths of a second.
        """
        code = self.network.code_digest()
        return None if code is None else f"{self.identity}{code}"

    @property
    def features_are_thumbnails(self) -> bool:
        """Whether the features are just the 32 × 32 thumbnails' values, so that they need not be kept twice."""
        return self.network.features_are_thumbnails

    @property
    def has_patch_tokens(self) -> bool:
        return self.network.has_patch_tokens

    @property
    def has_logits(self) -> bool:
        return self.network.has_logits

    @exact_math()
    def forward(self, images: Tensor) -> Tensor:
        is_batch = isinstance(images, Tensor) and images.ndim == 4 and images.shape[1] in (1, 3) and len(images)
        if not is_batch or images.dtype != torch.uint8:
            raise InputError(
                f"an Embedder takes a uint8 tensor of shape (n, 3, h, w), not {getattr(images, 'dtype', type(images))} "
                f"of shape {tuple(getattr(images, 'shape', ()))}. gpucopy.embed takes other forms."
            )
        in_colour = images.expand(-1, 3, -1, -1)
        return map_rows(lambda batch: self.run([self.prepare(batch.to(self.device))]), in_colour, self.batch_size)

    def run(self, prepared: list[Tensor], tokens: bool = False) -> Tensor:
        """The features (n, d) of batches that `prepare` has resized. Call it under `exact_math`.

        With `tokens`, the result is (n, 1 + patches, d): each image's features, then its patch tokens.
        """
        network = self.network.tokens if tokens and self.has_patch_tokens else self.network
        features = []
        for _, same_size in itertools.groupby(prepared, key=lambda images: images.shape[1:]):
            batches = list(same_size)
            features += self._run_in_batches(network, batches[0] if len(batches) == 1 else torch.cat(batches))
        if len({part.shape[1] for part in features}) > 1:
            raise InputError("the backbone's feature count depends on the image size; give resize and crop")
        return torch.cat(features)

    def _run_in_batches(self, network: Callable[[Tensor], Tensor], images: Tensor) -> list[Tensor]:
        def run_batch(rows: slice) -> Tensor:
            try:
                return network(images[rows])
            except Exception as error:
                if is_out_of_memory(error):  # later calls start from the smaller size too
                    self.batch_size = max(1, (rows.stop - rows.start) // 2)
                raise

        return list(in_batches(run_batch, len(images), self.batch_size))

    @exact_math()
    def logits(self, features: Tensor) -> Tensor:
        """Inception's features (n, 2048) to the logits (n, 1008) of the Inception Score, on the features' device."""
        return self.network.logits(features)

    def train(self, mode: bool = True) -> Self:
        """Stays in evaluation mode, even inside a model that trains."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves, but keeps its precision, even inside a model that is cast."""

        def move(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)

    def _note_new_weights(self, loaded: dict[str, Any], prefix: str, *_: Any) -> None:
        """Other weights get another identity, or the cache would serve the old features."""
        current = self.state_dict(prefix=prefix)
        new_digest = digest({name: loaded.get(name, current[name]) for name in current})
        if new_digest != digest(current):
            self.network.weights_digest = new_digest
