"""Puts one checkpoint after another into a diffusers pipeline that is loaded only once."""

import copy
import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gpucopy.checkpoints import adapters, files, layout
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.checkpoints.weights import first_few, load_weights
from gpucopy.errors import InputError, import_extra
from gpucopy.hardware import network_dtype
from gpucopy.monitor.batches import to_pixels
from gpucopy.sources.values import Reading


class PipelineLoader:
    def __init__(self, options: ModelOptions, device: torch.device) -> None:
        self._options, self._device = options, device
        self._base_location: str | None = None
        self._pipeline: Any = None
        self._dtype = torch.float32
        self._undo = ExitStack()  # takes the latest checkpoint out of the pipeline again

    def load(self, location: str) -> tuple[Any, str]:
        """The pipeline with this checkpoint's weights, and a few words that say which they are."""
        self._load_base(base_of(location, self._options))
        names = [name for name, component in self._pipeline.components.items() if component is not None]
        parts = layout.read_parts(Path(location), names, self._options)
        try:
            self._undo.close()
            described = [self._load_component(name, folder) for name, folder in parts.components.items()]
            if parts.file:
                described.append(self._load_file(parts.file, layout.denoiser_name(names)))
        except Exception:
            self._base_location = None  # a load that stopped halfway may have changed the base for good
            raise
        return self._pipeline.to(self._device), ", ".join(described) or "the pipeline as saved"

    def _load_base(self, location: str) -> None:
        if location == self._base_location:
            return
        self._base_location = self._pipeline = None  # frees the memory first
        self._undo = ExitStack()
        pipelines = import_extra("diffusers", "diffusers").DiffusionPipeline
        index = pipelines.load_config(location)
        self._dtype = sampling_dtype(self._options.pipeline_dtype, self._device, "transformer" in index)
        # The checker replaces each sample that it flags with a black image, which would hide a copy.
        unchecked = {"safety_checker": None, "requires_safety_checker": False}
        overrides = {name: value for name, value in unchecked.items() if name in index}
        overrides |= {name: None for name, entry in index.items() if entry == [None, None]}  # SD3 saved without T5
        self._pipeline = pipelines.from_pretrained(location, dtype=self._dtype, **overrides)
        self._pipeline.set_progress_bar_config(disable=True)
        self._base_location = location

    def _load_component(self, name: str, folder: Path) -> str:
        original = getattr(self._pipeline, name)
        if (folder / layout.PEFT_CONFIG).exists():
            self._check_base_is_given()
            adapters.load_peft_adapter(original, folder, self._undo)
            return f"LoRA on {name}"
        from_pretrained = type(original).from_pretrained
        if not isinstance(original, nn.Module):  # a tokenizer or scheduler
            self._replace(name, from_pretrained(folder))
            return folder.name
        network, loading = from_pretrained(folder, dtype=self._dtype, output_loading_info=True)
        if wrong_keys := [*loading["missing_keys"], *loading["unexpected_keys"]]:
            raise InputError(f"the keys in {folder.name} do not match its configuration: {first_few(wrong_keys)}")
        self._replace(name, network)
        return folder.name

    def _load_file(self, file: Path, denoiser_name: str) -> str:
        saved = files.read_checkpoint(file, self._options.allow_pickle)
        if adapters.is_adapter(saved):
            self._check_base_is_given()
            adapters.load_lora(self._pipeline, file, files.read_file(file, allow_pickle=False), self._undo)
            return f"LoRA: {file.name}"
        denoiser = copy.deepcopy(getattr(self._pipeline, denoiser_name).cpu())
        described = load_weights(denoiser, saved, self._options)
        self._replace(denoiser_name, denoiser)
        return f"{denoiser_name} from {file.name}, {described}"

    def _replace(self, name: str, component: Any) -> None:
        original = getattr(self._pipeline, name)
        if isinstance(original, nn.Module):
            original.cpu()  # the GPU need not hold both
        self._undo.callback(setattr, self._pipeline, name, original)
        setattr(self._pipeline, name, component)

    def _check_base_is_given(self) -> None:
        """A pipeline in the run's own folder may have the last adapter merged into it."""
        if not self._options.pipeline:
            raise InputError("it is a LoRA adapter. Give the pipeline that it was trained on as --pipeline.")


def base_of(location: str, options: ModelOptions) -> str:
    """The pipeline that a checkpoint is, or belongs in: a folder, or a name on the hub."""
    path = Path(location)
    if layout.is_pipeline(path) or not path.exists():
        base = location
    elif options.pipeline:
        base = options.pipeline
    elif layout.is_pipeline(path.resolve().parent):
        base = str(path.resolve().parent)
    else:
        raise InputError("it is only part of a pipeline. Give the pipeline that was fine-tuned as --pipeline.")
    folder = Path(base).expanduser()
    return str(folder.resolve()) if folder.exists() else base


def sampling_dtype(wanted: str, device: torch.device, has_transformer: bool) -> torch.dtype:
    """Flux and other transformers overflow in float16. DDPM's pipeline cannot return bfloat16 images."""
    if wanted != "auto":
        return getattr(torch, wanted)
    if device.type != "cuda":
        return torch.float32
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_transformer and has_bfloat16 else network_dtype(device)


def call_pipeline(pipeline: Any, count: int, **arguments: Any) -> Tensor:
    """`count` samples as uint8 (count, 3, h, w). `arguments` hold a list of prompts or classes, if it takes one."""
    for name, value in arguments.items():
        if "prompt" in name and isinstance(value, str):  # a negative prompt must be a list too
            arguments[name] = [value] * count
    if "batch_size" in inspect.signature(pipeline).parameters:
        arguments["batch_size"] = count
    # As floats, since PIL images would turn NaN into black without a word.
    images = pipeline(output_type="np", **arguments).images
    return to_pixels(torch.from_numpy(images).permute(0, 3, 1, 2), Reading("generated"))
