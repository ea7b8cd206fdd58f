"""The folders that diffusers' training scripts, PEFT and kohya's scripts write, and what each thing in them is."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from gpucopy.checkpoints import files
from gpucopy.checkpoints.averages import holds_averages
from gpucopy.checkpoints.names import is_averaged
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.errors import InputError

PIPELINE_INDEX, PEFT_CONFIG = "model_index.json", "adapter_config.json"
DENOISERS = ("unet", "transformer")
LORA_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# The first model that Accelerate's `save_state` was given. A script that saves it in diffusers' form may leave it.
ACCELERATE_STATE = re.compile(r"(model|pytorch_model|pytorch_model_fsdp(_0)?)(\.safetensors|\.bin|\.consolidated)?")
_NUMBERED = re.compile(r"checkpoint-\d+")
_COMPONENT = re.compile(r"(unet|transformer|text_encoder)(_\d)?(_ema)?")


class Parts(NamedTuple):
    """What a checkpoint changes in its base pipeline."""

    components: dict[str, Path]  # by the component's name: a folder that replaces it, or a PEFT adapter for it
    file: Path | None = None  # a LoRA adapter, or the denoiser's weights


def is_pipeline(folder: Path) -> bool:
    return (folder / PIPELINE_INDEX).exists()


def is_checkpoint_folder(folder: Path) -> bool:
    """Every checkpoint-N counts, so that one that is not understood gives an error."""
    if _COMPONENT.fullmatch(folder.name):
        return False
    markers = (PIPELINE_INDEX, PEFT_CONFIG, *DENOISERS, *(f"{name}_ema" for name in DENOISERS))
    return bool(_NUMBERED.fullmatch(folder.resolve().name)) or any((folder / name).exists() for name in markers)


def loose_files(run: Path) -> list[Path]:
    """Files that are each a checkpoint: kohya's adapters, and the adapter that a diffusers script ends with."""
    found = [path for path in run.iterdir() if path.is_file() and files.is_weights_file(path.name)]
    if is_pipeline(run):  # its other files repeat its own weights in other formats
        found = [path for path in found if path.name in LORA_FILES]
    elif is_checkpoint_folder(run):
        found = []
    subfolders = [folder for folder in run.glob("[!.]*/") if not is_checkpoint_folder(folder)]
    return found + [folder / name for folder in subfolders for name in LORA_FILES if (folder / name).exists()]


def read_parts(path: Path, component_names: Collection[str], options: ModelOptions) -> Parts:
    """Every set of weights in the checkpoint is either used or known to repeat another. Anything else is an error."""
    if path.is_file():
        return Parts({}, path)
    if not path.exists():  # a pipeline on the hub
        return Parts({})
    components = _component_folders(path, component_names, options.ema)
    if is_pipeline(path):  # the base has the rest already
        return Parts({name: folder for name, folder in components.items() if is_averaged(folder.name)})

    others = [entry for entry in sorted(path.iterdir()) if _holds_weights(entry) and not is_checkpoint_folder(entry)]
    others = [entry for entry in others if entry.name.removesuffix("_ema") not in components]
    if (path / PEFT_CONFIG).exists():
        components[denoiser_name(component_names)] = path
        others = [entry for entry in others if entry.name not in PEFT_FILES]
    lora = next((entry for entry in others if entry.name in LORA_FILES), None)
    states = [entry for entry in others if ACCELERATE_STATE.fullmatch(entry.name)]
    unknown = [entry.name for entry in others if entry.name not in LORA_FILES and entry not in states]
    unknown = [name for name in unknown if options.ema or not is_averaged(name)]
    if unknown:
        raise InputError(
            f"it holds weights in {', '.join(unknown)}, which fit nothing in the pipeline. Load them in a class of "
            "your own, given as --model, or evaluate saved samples."
        )

    if not (components or lora):
        return Parts({}, _only_state(states))
    has_average = any(is_averaged(folder.name) for folder in components.values())
    if options.ema and not has_average and holds_averages(files.read_registered_states(path, options.allow_pickle)):
        raise InputError(
            "its custom_checkpoint file holds averaged weights, which cannot be matched to the pipeline. "
            "To audit the trained weights, give --ema false."
        )
    return Parts(components, lora)


def denoiser_name(component_names: Collection[str]) -> str:
    for name in DENOISERS:
        if name in component_names:
            return name
    raise InputError(f"the pipeline has no {' or '.join(DENOISERS)} to put its weights in")


def _component_folders(checkpoint: Path, component_names: Collection[str], ema: bool) -> dict[str, Path]:
    found = {}
    for name in component_names:
        trained, averaged = checkpoint / name, checkpoint / f"{name}_ema"
        if ema and averaged.is_dir():
            found[name] = averaged
        elif trained.is_dir():
            found[name] = trained
        elif averaged.is_dir():
            raise InputError(f"it holds only averaged weights for {name}, but --ema is false")
    return found


def _holds_weights(entry: Path) -> bool:
    if files.is_training_state(entry.name):
        return False
    names = [path.name for path in entry.rglob("*")] if entry.is_dir() else [entry.name]
    return any(files.is_weights_file(name) or name.endswith(files.FSDP_SHARD) for name in names)


def _only_state(states: list[Path]) -> Path:
    """Accelerate's own state of the denoiser: a file if there is one, else its shards."""
    whole = [file for state in states for file in (state, state / "pytorch_model.bin") if file.is_file()]
    if not states:
        raise InputError("it holds no unet, transformer, text encoder or LoRA adapter")
    return (whole or states)[0]
