"""The table of named backbones, and what else a user may give as one."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from gpucopy.backbones.base import Backbone, Request
from gpucopy.backbones.external import OwnModule, Preprocessing, Timm, TorchScriptFile
from gpucopy.backbones.inception import Inception
from gpucopy.backbones.int16 import build_dinov2
from gpucopy.backbones.pixels import Pixels
from gpucopy.errors import InputError

BACKBONES: dict[str, Callable[[Request], Backbone]] = {
    "dinov2-small": build_dinov2,
    "dinov2-base": build_dinov2,
    "dinov2-large": build_dinov2,
    "inception": Inception,
    "pixels": Pixels,
}


def features_are_thumbnails(name: str | None) -> bool:
    """For stored features, which record only their backbone's name."""
    return getattr(BACKBONES.get(name or ""), "features_are_thumbnails", False)


def name_of(backbone: Any) -> str:
    """What reports and saved features call it."""
    if isinstance(backbone, nn.Module):
        return type(backbone).__name__
    if not isinstance(backbone, str | os.PathLike):
        raise InputError(f"backbone must be a name, a torch module or a file, not {type(backbone).__name__}")
    return Path(backbone).name if _is_file(backbone) else str(backbone)


def build(backbone: Any, request: Request, preprocessing: Preprocessing | None = None) -> Backbone:
    if isinstance(backbone, nn.Module):
        return OwnModule(request, backbone, preprocessing)
    if _is_file(backbone):
        return TorchScriptFile(request, Path(backbone).expanduser(), preprocessing)
    if backbone not in BACKBONES:
        request = dataclasses.replace(request, name=_timm_name(backbone))
    if preprocessing:
        raise InputError(f"the input_... options are for your own backbone; {backbone} has its own preprocessing")
    return BACKBONES.get(backbone, Timm)(request)


def _is_file(backbone: str | os.PathLike[str]) -> bool:
    if not isinstance(backbone, str):
        return True
    return backbone not in BACKBONES and Path(backbone).expanduser().is_file()


def _timm_name(name: str) -> str:
    import timm

    if name.startswith(("hf-hub:", "hf_hub:")):
        return name
    if not timm.is_model(name.removeprefix("timm/")):
        raise InputError(
            f"backbone must be one of {', '.join(BACKBONES)}, a timm model's name or the path of a TorchScript file. "
            f"There is no model or file {name!r}."
        )
    return name.removeprefix("timm/")
