"""Turns a checkpoint into a model that can be sampled."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpucopy.checkpoints.files import read_checkpoint
from gpucopy.checkpoints.finding import Checkpoint
from gpucopy.checkpoints.names import is_averaged
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.checkpoints.pipelines import PipelineLoader
from gpucopy.checkpoints.weights import load_weights
from gpucopy.errors import import_named


class Loaded(NamedTuple):
    model: Any  # a module, or a diffusers pipeline
    weights: str  # a few words for the table, which say which weights it has


def load_model(
    checkpoint: Checkpoint, options: ModelOptions, device: torch.device, pipelines: PipelineLoader
) -> Loaded:
    if checkpoint.kind == "diffusers":
        return Loaded(*pipelines.load(checkpoint.location))
    path = Path(checkpoint.location)
    saved = read_checkpoint(path, options.allow_pickle)
    model_class = import_named(options.model or "", "model")
    model = model_class(**_saved_arguments(saved, model_class) | options.model_args)
    # The steps of Lightning's load_from_checkpoint, which itself cannot choose among weights or rename keys.
    if "pytorch-lightning_version" in saved and hasattr(model, "on_load_checkpoint"):
        model.configure_model()
        model.on_load_checkpoint(saved)
    weights = load_weights(model, saved, options)
    if weights == "as saved" and is_averaged(path.name):
        weights = f"averaged: {path.name}"
    return Loaded(model.to(device), weights)


def _saved_arguments(saved: Mapping[str, Any], model_class: Any) -> dict[str, Any]:
    """The arguments that Lightning's `save_hyperparameters` kept, as far as the class takes them."""
    values = saved.get("hyper_parameters", {})
    parameters = inspect.signature(model_class).parameters
    named = {name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD}
    if saved.get("hparams_name") in named:  # they were one argument, such as a config
        return {saved["hparams_name"]: values}
    takes_any = len(named) < len(parameters)
    # LightningCLI adds keys such as _instantiator, which name code to import.
    public = {name: value for name, value in dict(values).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if takes_any or name in named}
