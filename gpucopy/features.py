"""Checks that turn what a user passes as features into (n, d) tensors."""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpucopy.errors import InputError, brief
from gpucopy.hardware import Device, fits_on, pick_device
from gpucopy.memory import in_batches, is_out_of_memory

Features = Tensor | np.ndarray

MAX_MAGNITUDE = 1e100  # squares must stay finite in float64


def as_tensor(values: Any) -> Tensor:
    """A tensor that shares the memory of `values` where it can. It is only ever read."""
    if isinstance(values, Tensor):
        return values.detach()
    array = np.asarray(values)
    array = np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("="))
    array = array.reshape(-1).reshape(array.shape)  # an axis of length 1 can keep a negative stride
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about read-only arrays
        return torch.from_numpy(array)


def magnitude(values: Tensor) -> float:
    """The largest absolute value, or NaN, without a copy of the input."""
    least, most = torch.aminmax(values)
    return float(torch.maximum(most, -least))


def split_evenly(count: int, most: int) -> list[slice]:
    """The fewest consecutive slices of range(count) that hold at most `most` each, as equal in length as can be.

    >>> split_evenly(10, most=4)
    [slice(0, 3, None), slice(3, 6, None), slice(6, 10, None)]
    """
    parts = math.ceil(count / most)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def map_rows(function: Callable[[Tensor], Tensor], rows: Tensor, step: int) -> Tensor:
    """`function` of `step` rows at a time, or of fewer if memory runs out. It gives a row for each that it is given.

    The results are written into one tensor as they come. A list of small results would pin the large temporaries
    between them in malloc's heap: gigabytes, at a million rows.
    """
    if not len(rows):
        return function(rows)
    results = in_batches(lambda batch: function(rows[batch]), len(rows), step)
    first = next(results)
    whole = first.new_empty((len(rows), *first.shape[1:]))
    start = 0
    for result in itertools.chain([first], results):
        whole[start : start + len(result)] = result
        start += len(result)
    return whole


def check_features(values: Any, role: str, minimum: int = 1) -> Tensor:
    return check_finite(as_features(values, role, minimum), role)


def as_features(values: Any, role: str, minimum: int) -> Tensor:
    """float32 or float64 (n, d), with at least `minimum` rows. Unlike `check_features`, it reads no value."""
    try:
        features = as_tensor(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{role} must be an (n, d) array of numbers: {brief(error)}") from error
    if features.ndim != 2 or features.shape[1] == 0 or features.is_complex():
        raise InputError(
            f"{role} must be real features of shape (n, d), not {features.dtype} of shape {tuple(features.shape)}. "
            "gpucopy.embed turns images into features."
        )
    check_count(len(features), role, minimum)
    needs_float64 = features.dtype in (torch.float64, torch.int32, torch.int64)
    return features.to(torch.float64 if needs_float64 else torch.float32).contiguous()


def check_finite(features: Tensor, role: str) -> Tensor:
    if len(features) and not magnitude(features) <= MAX_MAGNITUDE:
        largest = torch.linalg.vector_norm(features, ord=torch.inf, dim=1).double()
        bad = (largest.isnan() | (largest > MAX_MAGNITUDE)).nonzero()[:, 0]
        raise InputError(
            f"{role} has NaN or infinite values (or values beyond {MAX_MAGNITUDE:g}) in {len(bad)} of its "
            f"{len(features)} rows, first in row {int(bad[0])}"
        )
    return features


def check_count(count: int, role: str, minimum: int) -> None:
    if count < minimum:
        items = "samples" if role == "generated" else "images"
        raise InputError(f"{role} has too few {items}: {count}, where at least {minimum} are needed")


def check_dimensions(advice: str = "Embed every set with the same backbone.", /, **dimensions: int) -> None:
    if len(set(dimensions.values())) > 1:
        found = ", ".join(f"{role} has {size}" for role, size in dimensions.items())
        raise InputError(f"the features' dimensions differ: {found}. {advice}")


def check_sets(device: Device, minimum: int, **sets: Any) -> tuple[torch.device, list[Any]]:
    """Check feature sets against each other and put those that fit on the device. A missing set stays None.

    Returns the device and the sets. Without a `device`, it is the sets' own GPU, else any GPU, else the CPU.
    """
    given = {role: check_features(values, role, minimum) for role, values in sets.items() if values is not None}
    check_dimensions(**{role: features.shape[1] for role, features in given.items()})
    own_gpu = next((features.device for features in given.values() if features.is_cuda), None)
    chosen = pick_device(device or own_gpu)
    return chosen, [place(given[role], chosen) if role in given else None for role in sets]


def place(values: Tensor, device: torch.device) -> Tensor:
    """Move to the device, unless too large for it: what stays on the host is streamed from there."""
    if values.device == device:
        return values
    try:
        return values.to(device) if fits_on(device, values.nbytes) else values
    except RuntimeError as error:  # free memory may be fragmented, or taken by another process since it was counted
        if not is_out_of_memory(error):
            raise
        return values
