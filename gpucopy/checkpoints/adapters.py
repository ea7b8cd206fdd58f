"""Loads LoRA adapters into a diffusers pipeline, and checks that all of their weights arrived."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gpucopy.checkpoints.layout import denoiser_name
from gpucopy.errors import InputError, import_extra

_ADAPTER_KEY = re.compile(r"lora[._]|lokr_")
_KOHYA_NETWORK = re.compile(r"lora_(unet|transformer|te\d?)_")


def is_adapter(saved: Mapping[str, Any]) -> bool:
    return any(_ADAPTER_KEY.search(str(key)) for key in saved)


def load_lora(pipeline: Any, file: Path, saved: Mapping[str, Any], undo: ExitStack) -> None:
    """Load a file in diffusers' or kohya's format, which holds `saved`. Closing `undo` takes it out again."""
    import_extra("peft", "diffusers")
    where = {"weight_name": file.name, "local_files_only": True}
    if hasattr(pipeline, "load_lora_weights"):
        undo.callback(pipeline.unload_lora_weights)
        pipeline.load_lora_weights(str(file.parent), **where)
    else:  # DDPM's and DiT's pipelines, among others
        name = denoiser_name(pipeline.components)
        denoiser = _with_lora_loader(getattr(pipeline, name))
        has_prefix = any(key.startswith(f"{name}.") for key in saved)
        undo.callback(denoiser.unload_lora)
        denoiser.load_lora_adapter(str(file.parent), prefix=name if has_prefix else None, **where)
    networks = [component for component in pipeline.components.values() if isinstance(component, nn.Module)]
    _check_loaded(networks, saved)


def load_peft_adapter(network: nn.Module, folder: Path, undo: ExitStack) -> None:
    """Load what a `PeftModel` saved. Its layers go into `network` itself."""
    peft = import_extra("peft", "diffusers")
    adapted = peft.PeftModel.from_pretrained(network, str(folder))
    originals = {
        name: each.original_module for name, each in network.named_modules() if hasattr(each, "original_module")
    }
    for name, original in originals.items():  # layers that were trained whole, whose trained copy `unload` would keep
        undo.callback(network.set_submodule, name, original)
    undo.callback(adapted.unload)
    _check_loaded([network], peft.load_peft_weights(str(folder), device="cpu"))


def _with_lora_loader(network: Any) -> Any:
    """diffusers' loader works for any of its models, but only some inherit it."""
    mixin = import_extra("diffusers.loaders", "diffusers").PeftAdapterMixin
    if not isinstance(network, mixin):
        own = type(network)
        network.__class__ = type(own.__name__, (own, mixin), {"__module__": own.__module__})
    return network


def _check_loaded(networks: list[nn.Module], saved: Mapping[str, Any]) -> None:
    """The loaders only log what they leave out, and the audit would then be of the base model.

    They rename keys and rescale values, so it is the number of values that is compared.
    """
    loaded = [_adapter_size(network) for network in networks]
    in_file = sum(value.numel() for value in saved.values() if isinstance(value, Tensor) and value.ndim)
    # A kohya adapter for fused attention layers grows as it is loaded, which could hide a network that was left out.
    kohya_networks = {match[1] for key in saved if (match := _KOHYA_NETWORK.match(key))}
    if sum(loaded) < in_file or sum(map(bool, loaded)) < len(kohya_networks):
        raise InputError(
            f"the adapter was not loaded whole: it holds {in_file:,} values, and the pipeline took {sum(loaded):,}. "
            "It was trained on another pipeline, or is of a kind that diffusers cannot load."
        )


def _adapter_size(network: nn.Module) -> int:
    is_added = re.compile(r"\.(lora_|lokr_|modules_to_save\.)").search
    return sum(tensor.numel() for key, tensor in network.state_dict().items() if is_added(key))
