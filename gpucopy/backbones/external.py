"""Networks that gpucopy did not write: a timm model, the user's own module, or a TorchScript file."""

import copy
import dataclasses
import hashlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpucopy.backbones import weights as weight_files
from gpucopy.backbones.base import Backbone, Request
from gpucopy.backbones.fingerprint import fingerprint
from gpucopy.errors import InputError, WeightsError, brief
from gpucopy.memory import is_out_of_memory
from gpucopy.storage import text_digest

LUMA = (0.299, 0.587, 0.114)  # Rec. 601's weights of red, green and blue, as in Pillow


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `size`, scale to [0, 1], turn grey if there is one channel, subtract `mean`, and divide by `std`."""

    size: tuple[int, int] | None = None
    channels: int = 3
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def from_options(cls, size: Any, channels: Any, mean: Any, std: Any) -> "Preprocessing | None":
        """Checks the `input_...` options. None if none was given."""
        if all(option is None for option in (size, channels, mean, std)):
            return None
        if channels not in (None, 1, 3):
            raise InputError(f"input_channels must be 1 or 3, not {channels!r}")
        channels = int(channels or 3)
        means = _per_channel("input_mean", 0 if mean is None else mean, channels)
        stds = _per_channel("input_std", 1 if std is None else std, channels)
        if min(stds) <= 0:
            raise InputError(f"input_std must be above 0, not {std!r}")
        return cls(None if size is None else _height_and_width(size), channels, means, stds)


def _height_and_width(size: Any) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, Integral) and int(side) >= 1 for side in sides):
        raise InputError(f"input_size must be a whole number of pixels, or a height and a width, not {size!r}")
    return int(sides[0]), int(sides[1])


def _per_channel(name: str, given: Any, channels: int) -> tuple[float, ...]:
    try:
        values = tuple(np.asarray(given, dtype=np.float64).ravel().tolist())
    except (TypeError, ValueError):
        values = ()
    if len(values) not in (1, channels) or not all(map(math.isfinite, values)):
        raise InputError(f"{name} must be one number, or one for each of the {channels} input_channels, not {given!r}")
    return values[:1] if len(set(values)) == 1 else values


class External(Backbone):
    """The network gets preprocessed floats, and runs under autocast."""

    mean: Tensor
    std: Tensor

    def __init__(self, request: Request, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__(request)
        self.network = network
        self.compute_dtype = request.dtype()
        self.input_size = preprocessing.size
        self.channels = preprocessing.channels
        self.register_buffer("mean", torch.tensor(preprocessing.mean, dtype=torch.float32)[:, None, None])
        self.register_buffer("std", torch.tensor(preprocessing.std, dtype=torch.float32)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        inputs = self._preprocess(images)
        try:
            with torch.autocast(images.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32):
                features = self.network(inputs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().rpartition("\n")[2]  # TorchScript's traceback comes before it
            raise InputError(
                f"the backbone {self.name} failed on images of shape {tuple(inputs.shape)}: {cause} "
                "(input_size and input_channels set what your own backbone is given)"
            ) from error
        if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != len(images):
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise InputError(f"the backbone must return an (n, d) tensor; for {len(images)} images it gave {found}")
        return features.flatten(1).float()

    def _preprocess(self, images: Tensor) -> Tensor:
        """uint8 (n, 3, h, w) to float32 (n, channels, h, w)."""
        values = images.float() / 255
        if self.channels == 1:
            red, green, blue = values.split(1, dim=1)
            values = green + LUMA[0] * (red - green) + LUMA[2] * (blue - green)  # in this form, grey stays exact
        return (values - self.mean) / self.std


class Timm(External):
    """A model from timm, with the preprocessing that it was trained with, except for its crop."""

    def __init__(self, request: Request) -> None:
        import timm

        with weight_files.loading(request, "the model's weights from huggingface.co/timm"):
            local = {"file": str(weight_files.find_file(request.weights))} if request.weights else None
            network = timm.create_model(request.name, pretrained=True, num_classes=0, pretrained_cfg_overlay=local)
        config = timm.data.resolve_model_data_config(network)
        channels, height, width = config["input_size"]
        super().__init__(request, network, Preprocessing((height, width), channels, config["mean"], config["std"]))
        self.weights_digest = weight_files.digest(network.state_dict())


class Own(External):
    """The user's network. Nothing is known of how it bears half precision, so "auto" is float32."""

    def __init__(self, request: Request, network: nn.Module, preprocessing: Preprocessing | None, digest: str) -> None:
        if request.weights:
            raise InputError("weights apply to named networks, not to 'pixels' or your own module")
        if request.precision == "auto":
            request = dataclasses.replace(request, precision="float32")
        preprocessing = preprocessing or Preprocessing()
        super().__init__(request, network, preprocessing)
        self.preprocessing = preprocessing
        # Preprocessing changes the features as weights do, so saved features must record it too.
        is_plain = preprocessing == Preprocessing()
        self.weights_digest = digest if is_plain else text_digest(f"{digest}:{dataclasses.astuple(preprocessing)}")

    def code_digest(self) -> str | None:
        return str(self.preprocessing)

    def _preprocess(self, images: Tensor) -> Tensor:
        return super()._preprocess(images.contiguous())  # the user's code may call `view`


class OwnModule(Own):
    def __init__(self, request: Request, module: nn.Module, preprocessing: Preprocessing | None) -> None:
        private_copy = copy.deepcopy(module)  # so that the user's module keeps its mode and device
        super().__init__(request, private_copy, preprocessing, weight_files.digest(module.state_dict()))

    def code_digest(self) -> str | None:
        return fingerprint(self, self.mean.device)


class TorchScriptFile(Own):
    """The file holds both the code and the weights, so its digest identifies the network."""

    def __init__(self, request: Request, path: Path, preprocessing: Preprocessing | None) -> None:
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
            with warnings.catch_warnings(action="ignore"):  # torch would have new models exported in another format
                network = torch.jit.load(path, map_location=request.device)
        except (OSError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise WeightsError(
                f"the backbone {path} could not be loaded as TorchScript ({brief(error)}). Save your network with "
                "torch.jit.save; a file of weights alone goes in weights, beside its network's name."
            ) from error
        super().__init__(request, network, preprocessing, digest)
        if preprocessing is None:
            warnings.warn(
                f"{path.name} does not say how its images are prepared, so it gets them in [0, 1] at their own size. "
                "Give input_size, input_mean and input_std if it needs them, as SSCD does, or input_mean=0 if not.",
                stacklevel=2,
            )
