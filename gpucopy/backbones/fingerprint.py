"""A digest of everything that a user's module computes with, under which its features can be cached.

Equal weights do not make equal modules: two may differ in a pooling size, a hook or a line of `forward`. So the digest
covers three things, and errs towards computing features again.

1. The module's whole state, as pickle sees it.
2. The code of its classes and functions, with the functions and constants that this code names. Code from an
   installed library is known by its file.
3. Its output on fixed images, which reflects whatever else it reads, such as a configuration in another file.
"""

import copy
import functools
import hashlib
import io
import pickle
import sys
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gpucopy.backbones.base import Backbone
from gpucopy.backbones.weights import digest
from gpucopy.hardware import exact_math
from gpucopy.randomness import seeded

PROBE_SIDES = (32, 224)
_FOLLOWED = (types.FunctionType, type, int, float, str, tuple)  # the global values and class attributes that count


def fingerprint(backbone: Backbone, device: torch.device) -> str | None:
    """None if the module cannot be described, or has weights that are still to be drawn at random."""
    if any(nn.parameter.is_lazy(parameter) for parameter in backbone.parameters()):
        return None
    description = io.BytesIO()
    try:
        _Describer(description).dump((backbone, _probe(backbone, device), str(torch.__version__), sys.version))
    except Exception:  # a user's objects may raise anything; it only costs them the cache
        return None
    return hashlib.sha256(description.getvalue()).hexdigest()[:32]


def _probe(backbone: Backbone, device: torch.device) -> list[Tensor | None]:
    """The features of noise images, or None for a size that the module does not take."""
    outputs: list[Tensor | None] = []
    for size in [backbone.input_size] if backbone.input_size else [(side, side) for side in PROBE_SIDES]:
        with seeded(0), exact_math():
            image = torch.randint(256, (1, 3, *size), dtype=torch.uint8, device="cpu").to(device)
            try:
                outputs.append(copy.deepcopy(backbone)(image))  # a copy, as a call may change a module's state
            except Exception:
                outputs.append(None)
    return outputs


class _Describer(pickle.Pickler):
    """Pickles code by its content where pickle would give only a name. The result is never loaded."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._numbers: dict[Any, int] = {}  # of the functions and classes that were met, which may name each other

    def persistent_id(self, value: Any) -> Any:
        """A stand-in for `value`, or None to pickle it as usual."""
        if isinstance(value, Tensor):
            return [str(value.dtype), list(value.shape), digest({"": value.detach().contiguous()})]
        if isinstance(value, torch.jit.ScriptModule):
            with warnings.catch_warnings(action="ignore"):  # torch would have new models exported in another format
                torch.jit.save(value, saved := io.BytesIO())
            return hashlib.sha256(saved.getvalue()).hexdigest()
        if isinstance(value, set | frozenset):  # whose order changes from one process to the next
            return sorted(value, key=repr)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, types.FunctionType | type):
            return self._describe_code(value)
        return None

    def _describe_code(self, value: types.FunctionType | type) -> list[Any]:
        if value in self._numbers:
            return [self._numbers[value]]
        self._numbers[value] = len(self._numbers)
        name = f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, type):
            library = _library_version(value.__module__)
            return [name, library] if library else [name, value.__bases__, _followed(vars(value))]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]  # a decorator keeps its function here
        if library := _library_version(value.__globals__.get("__name__")):  # `wraps` would change __module__
            return [name, library, closure]
        named = {each: value.__globals__.get(each) for each in _names(value.__code__)}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, closure, _followed(named)]


@functools.cache
def _library_version(module_name: str | None) -> str | None:
    """For an installed library, whose code is too large to follow: a digest of the module's file. Otherwise None."""
    package = (module_name or "").partition(".")[0]
    if package in ("torch", "gpucopy", *sys.stdlib_module_names):  # the cache records their versions
        return package
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if file is None or "site-packages" not in Path(file).parts:
        return None
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def _names(code: types.CodeType) -> Iterator[str]:
    """Every global and attribute that the code names, also in its inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _followed(namespace: Any) -> list[tuple[str, Any]]:
    """The functions, classes and constants of a namespace. Methods and properties count as their functions."""
    followed = []
    for name, value in namespace.items():
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        elif isinstance(value, property):
            value = value.fget
        if isinstance(value, _FOLLOWED) and name != "__firstlineno__":
            followed.append((name, value))
    return followed
