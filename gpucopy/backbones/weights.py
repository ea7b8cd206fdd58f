"""Fetching and reading the weights of named networks."""

import hashlib
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gpucopy.backbones.base import Request
from gpucopy.errors import WeightsError, brief

Weights = dict[str, Tensor]

HUB_FILE = "model.safetensors"


def digest(state: dict[str, Any]) -> str:
    """Of the tensors' bytes, in the order of their names. Saved features record it, so it must never change."""
    running = hashlib.sha256()
    for _, tensor in sorted(state.items()):
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            running.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return running.hexdigest()[:32]


@contextmanager
def loading(request: Request, origin: str) -> Iterator[None]:
    """Turn a failure to fetch or load weights into advice. `origin` says where a user can get them."""
    try:
        yield
    except Exception as error:  # the hub's client, the file formats and the networks each have their own
        known_causes = {KeyError: f"they lack {error}", pickle.UnpicklingError: "it is not a file of plain tensors"}
        reason = known_causes.get(type(error), brief(error))
        if request.weights:
            message = f"the weights in {request.weights} could not be loaded into {request.name}: {reason}"
        else:
            message = (
                f"the weights of {request.name} could not be downloaded ({reason}). "
                f"Fetch {origin} where there is a network, and give its path as weights."
            )
        raise WeightsError(message) from error


def download(repository: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # The cache first: on a cluster without a network, asking the hub stalls.
    cached = try_to_load_from_cache(repository, HUB_FILE)
    return cached if isinstance(cached, str) else hf_hub_download(repository, HUB_FILE)


def find_file(file_or_folder: str) -> Path:
    path = Path(file_or_folder).expanduser()
    return path / HUB_FILE if path.is_dir() else path


def read(file_or_folder: str) -> Weights:
    path = find_file(file_or_folder)
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
