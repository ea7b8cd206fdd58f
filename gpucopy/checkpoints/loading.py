"""Turns a checkpoint into a model that can be sampled. No pickled code runs unless the user allows it."""

import inspect
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gpucopy.checkpoints.finding import Checkpoint
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.errors import InputError, import_extra, import_named

_EMA_KEYS = ("ema", "ema_state_dict", "state_dict_ema", "model_ema", "ema_model")
# Lightning's WeightAveraging saves the average as state_dict, and the trained weights as current_model_state.
_PLAIN_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("ema_model.", "module.")  # of ema-pytorch, and of DDP and AveragedModel


def load_model(checkpoint: Checkpoint, options: ModelOptions, device: torch.device) -> Any:
    load = _load_module if checkpoint.kind == "weights" else _load_pipeline
    return load(Path(checkpoint.location), checkpoint.kind, options).to(device)


def _load_module(path: Path, _kind: str, options: ModelOptions) -> nn.Module:
    try:
        saved = (
            load_file(path)
            if path.suffix == ".safetensors"
            else torch.load(path, "cpu", weights_only=not options.allow_pickle)
        )
    except pickle.UnpicklingError as error:
        raise InputError(
            "it is damaged, or holds pickled objects, which can run code. If you trust it, set allow_pickle."
        ) from error
    saved = saved.state_dict() if isinstance(saved, nn.Module) else saved
    kind = import_named(options.model or "", "model")
    model = kind(**_saved_arguments(saved, kind) | options.model_args)
    # The steps of Lightning's load_from_checkpoint, which cannot choose among weights or rename keys.
    if "pytorch-lightning_version" in saved and hasattr(model, "on_load_checkpoint"):
        model.configure_model()
        model.on_load_checkpoint(saved)
    strict = getattr(model, "strict_loading", True)
    model.load_state_dict(_fit_keys(_choose_weights(saved, options), list(model.state_dict()), strict), strict=strict)
    return model


def _saved_arguments(saved: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    values, accepted = saved.get("hyper_parameters", {}), inspect.signature(kind).parameters
    takes_any = {name for name, each in accepted.items() if each.kind == each.VAR_KEYWORD}
    if saved.get("hparams_name") in accepted.keys() - takes_any:  # they were one argument, such as a config
        return {saved["hparams_name"]: values}
    # LightningCLI adds keys such as _instantiator, which name code to import.
    return {name: x for name, x in dict(values).items() if not name.startswith("_") and (takes_any or name in accepted)}


def _choose_weights(saved: Mapping[str, Any], options: ModelOptions) -> Mapping[str, Tensor]:
    if options.state_key and options.state_key not in saved:
        raise InputError(f"it has no entry {options.state_key!r}; it has {_some(list(saved))}")
    keys = (options.state_key or "", *(_EMA_KEYS if options.ema else ("current_model_state",)), *_PLAIN_KEYS)
    chosen = next((saved[key] for key in keys if isinstance(saved.get(key), Mapping | nn.Module)), saved)
    return chosen.state_dict() if isinstance(chosen, nn.Module) else chosen


def _fit_keys(weights: Mapping[str, Tensor], expected: list[str], strict: bool) -> dict[str, Tensor]:
    """Rename past torch.compile's `_orig_mod.`, anywhere in a key on either side, and past wrapping modules."""
    names = {name.replace("_orig_mod.", ""): name for name in expected}
    found = {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()}
    for prefix in _WRAPPERS:
        inner = {name.removeprefix(prefix): tensor for name, tensor in found.items() if name.startswith(prefix)}
        if inner and not found.keys() & names.keys():
            found = inner
    if found.keys() != names.keys() and (strict or not found.keys() & names.keys()):
        missing, unexpected = sorted(names.keys() - found.keys()), sorted(found.keys() - names.keys())
        raise InputError(
            f"its keys do not match the model's. Missing: {_some(missing)}. Unexpected: {_some(unexpected)}."
        )
    return {names[name]: tensor for name, tensor in found.items() if name in names}


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "") or "none"


def _load_pipeline(path: Path, kind: str, options: ModelOptions) -> Any:
    diffusers = import_extra("diffusers", "diffusers")
    base, parts = str(path), {}
    if kind == "unet":
        base = options.pipeline or str(path.parent)
        if not options.pipeline and not (path.parent / "model_index.json").exists():
            raise InputError("it holds only a network. Give the pipeline with its scheduler as --pipeline.")
        folder = path / ("unet_ema" if options.ema and (path / "unet_ema").is_dir() else "unet")
        kind_of_unet = getattr(diffusers, diffusers.UNet2DModel.load_config(folder)["_class_name"])
        parts["unet"], problems = kind_of_unet.from_pretrained(
            folder, output_loading_info=True, low_cpu_mem_usage=False
        )
        if wrong := [*problems["missing_keys"], *problems["unexpected_keys"]]:
            raise InputError(f"its keys do not match its configuration: {_some(wrong)}")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base, **parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def sample_pipeline(pipeline: Any, count: int, **arguments: Any) -> Any:
    size = "num_images_per_prompt" if "prompt" in arguments else "batch_size"
    return pipeline(**{size: count}, output_type="pil", **arguments).images
