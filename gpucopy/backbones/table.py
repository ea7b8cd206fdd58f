"""The table of backbones, and where their weights come from."""

import copy
import functools
import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gpucopy.backbones import dinov2
from gpucopy.errors import InputError, WeightsError, brief
from gpucopy.resize import THUMBNAIL, resize, thumbnails

# Name: the timm repository on Hugging Face, width, depth.
DINOV2 = {
    "dinov2-small": ("timm/vit_small_patch14_dinov2.lvd142m", 384, 12),
    "dinov2-base": ("timm/vit_base_patch14_dinov2.lvd142m", 768, 12),
    "dinov2-large": ("timm/vit_large_patch14_dinov2.lvd142m", 1024, 24),
}
NAMES = (*DINOV2, "inception", "pixels")


class Backbone(NamedTuple):
    prepare: Callable[[Tensor], Tensor]  # uint8 NCHW of any size to the network's input
    network: nn.Module
    digest: str  # of the weights as they were given
    input_size: tuple[int, int] | None = None  # the height and width that `prepare` gives


class Pixels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.flatten(1).float().mul_(1 / 255)


class Wrapped(nn.Module):
    """Someone else's network: it gets normalised floats and runs under autocast."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, dtype: torch.dtype, mean: Any = (0,), std: Any = (1,)) -> None:
        super().__init__()
        self.network, self.dtype = network, dtype
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32)[:, None, None])
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype != torch.float32):
            features = self.network((images.float() / 255 - self.mean) / self.std)
        if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != len(images):
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise InputError(f"the backbone must return an (n, d) tensor; for {len(images)} images it gave {found}")
        return features.flatten(1).float()


def _contiguous(images: Tensor) -> Tensor:
    return images.contiguous()


def build(backbone: str | nn.Module, weights: str | None, dtype: torch.dtype) -> Backbone:
    if weights and (backbone == "pixels" or not isinstance(backbone, str)):
        raise InputError("weights apply to named networks, not to 'pixels' or your own module")
    if isinstance(backbone, nn.Module):
        # A copy, so that the user's module keeps its mode and device.
        return Backbone(_contiguous, Wrapped(copy.deepcopy(backbone), dtype), digest(backbone.state_dict()))
    if not isinstance(backbone, str):
        raise InputError(f"backbone must be a name or a torch module, not {type(backbone).__name__}")
    if backbone == "pixels":
        return Backbone(thumbnails, Pixels(), "", (THUMBNAIL, THUMBNAIL))
    if backbone in DINOV2:
        return _dinov2(backbone, weights, dtype)
    return _inception(weights, dtype) if backbone == "inception" else _timm(backbone, weights, dtype)


def _dinov2(name: str, weights: str | None, dtype: torch.dtype) -> Backbone:
    repository, width, depth = DINOV2[name]
    with _loading(name, weights, f"model.safetensors from huggingface.co/{repository}"):
        state = _read(weights or _download(repository))
        if state["cls_token"].shape[-1] != width or {"reg_token", "register_tokens"} & state.keys():
            raise ValueError("they belong to another DINOv2 model")
        network = dinov2.DinoV2(state, depth, dtype)
    prepare = functools.partial(resize, height=dinov2.SIZE, width=dinov2.SIZE)
    return Backbone(prepare, network, digest(state), (dinov2.SIZE, dinov2.SIZE))


def _inception(weights: str | None, dtype: torch.dtype) -> Backbone:
    from gpucopy.backbones import inception

    with _loading("inception", weights, inception.URL_INCEPTION_V3):
        state = _read(weights) if weights else inception.download()
        network = inception.Inception(state, dtype)
    return Backbone(inception.prepare, network, digest(state), (inception.SIZE, inception.SIZE))


def _timm(name: str, weights: str | None, dtype: torch.dtype) -> Backbone:
    import timm

    if not name.startswith(("hf-hub:", "hf_hub:")):
        name = name.removeprefix("timm/")
        if not timm.is_model(name):
            raise InputError(f"backbone must be one of {', '.join(NAMES)} or a timm model's name, not {name!r}")
    with _loading(name, weights, "the model's weights from huggingface.co/timm"):
        local = {"file": str(_weights_file(weights))} if weights else None
        network = timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay=local)
    config = timm.data.resolve_model_data_config(network)
    _, height, width = config["input_size"]
    wrapped = Wrapped(network, dtype, config["mean"], config["std"])
    prepare = functools.partial(resize, height=height, width=width)
    return Backbone(prepare, wrapped, digest(network.state_dict()), (height, width))


def digest(state: dict[str, Any]) -> str:
    running = hashlib.sha256()
    for _, tensor in sorted(state.items()):
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            running.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return running.hexdigest()[:32]


@contextmanager
def _loading(name: str, weights: str | None, origin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client, the file formats and the networks each have their own
        cause = {KeyError: f"they lack {error}", pickle.UnpicklingError: "it is not a file of plain tensors"}
        reason = cause.get(type(error), brief(error))
        if weights:
            raise WeightsError(f"the weights in {weights} could not be loaded into {name}: {reason}") from error
        raise WeightsError(
            f"the weights of {name} could not be downloaded ({reason}). Fetch {origin} where there is a network, "
            "and give its path as weights."
        ) from error


def _download(repository: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # The cache first: on a cluster without a network, asking the hub stalls.
    cached = try_to_load_from_cache(repository, "model.safetensors")
    return cached if isinstance(cached, str) else hf_hub_download(repository, "model.safetensors")


def _weights_file(weights: str) -> Path:
    path = Path(weights).expanduser()
    return path / "model.safetensors" if path.is_dir() else path


def _read(weights: str) -> dict[str, Tensor]:
    path = _weights_file(weights)
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
