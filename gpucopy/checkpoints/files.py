"""Reads files of weights. No pickled code runs unless the user allows it."""

import pickle
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from gpucopy.errors import InputError

CONSOLIDATED = ".consolidated"  # what Lightning adds to the name of a sharded checkpoint that it has joined
WEIGHT_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors", CONSOLIDATED)
FSDP_SHARD, DEEPSPEED_SHARD = ".distcp", "model_states.pt"

_TRAINING_STATE = re.compile(
    r"(\.|optimizer|scheduler|scaler|rng_state|training_args).*"
    r"|(opt|optim|sampler|dl_state_dict)[_-]?\d*\.\w+"  # improved-diffusion's and Accelerate's
    r"|.*_optim_states\.pt"  # DeepSpeed's
)


def is_training_state(name: str) -> bool:
    """Whether a file or folder of this name holds an optimiser's state or the like, and no model."""
    return _TRAINING_STATE.fullmatch(name) is not None


def is_weights_file(name: str) -> bool:
    return name.lower().endswith(WEIGHT_SUFFIXES) and not is_training_state(name)


def read_checkpoint(path: Path, allow_pickle: bool) -> dict[str, Any]:
    """What a file holds, together with what Accelerate saved beside it."""
    if path.is_dir():
        raise InputError(f"it is sharded. Join it, and then run gpucopy again: {_consolidation_command(path)}")
    saved = read_file(path, allow_pickle)
    saved = saved.state_dict() if isinstance(saved, nn.Module) else saved
    if not isinstance(saved, Mapping):
        raise InputError(f"it holds a {type(saved).__name__}, not a dict of weights")
    return dict(saved) | read_registered_states(path.parent, allow_pickle)


def read_registered_states(folder: Path, allow_pickle: bool) -> dict[str, Any]:
    """The objects that were given to Accelerate's `register_for_checkpointing`. An EMA is often one of them."""
    return {file.stem: read_file(file, allow_pickle) for file in sorted(folder.glob("custom_checkpoint_*.pkl"))}


def read_file(path: Path, allow_pickle: bool) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        return torch.load(path, "cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path.name} is damaged, or holds pickled objects, which can run code. If you trust it, give "
            "--allow-pickle."
        ) from error


def peek(path: Path, allow_pickle: bool) -> Mapping[str, Any]:
    """A torch file's entries, without reading its tensors. Empty if that fails; loading it will then say why."""
    try:
        saved = torch.load(path, "cpu", weights_only=not allow_pickle, mmap=True)
    except Exception:
        return {}
    return saved if isinstance(saved, Mapping) else {}


def _consolidation_command(folder: Path) -> str:
    joined = f"{folder}{CONSOLIDATED}"
    if (folder / "meta.pt").exists():  # Lightning's FSDP
        words = ["-m", "pytorch_lightning.utilities.consolidate_checkpoint", folder]
    elif any(folder.glob(f"*{FSDP_SHARD}")):
        words = ["-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", folder, joined]
    else:  # DeepSpeed saves this script with every checkpoint. It would cut its output into parts of 5 GB.
        script = folder.parent / "zero_to_fp32.py"
        words = [script, folder.parent, joined, "--tag", folder.name, "--max_shard_size", "1000GB"]
    return shlex.join(["python", *map(str, words)])
