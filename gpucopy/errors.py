"""The errors whose message is all that a user needs."""

import importlib
import pkgutil
from types import ModuleType
from typing import Any


class GpucopyError(Exception):
    """The command line prints these without a traceback."""


class InputError(GpucopyError, ValueError):
    """The data or an option is wrong."""


class WeightsError(GpucopyError, OSError):
    """A network's weights could not be fetched or do not fit it."""


class MissingExtraError(GpucopyError, ImportError):
    """An optional dependency was asked for and is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:  # faiss-gpu raises RuntimeError without its CUDA libraries
        raise MissingExtraError(
            f'{module} could not be imported ({error}). In your gpucopy checkout, run: pip install ".[{extra}]"'
        ) from error


def import_named(path: str, what: str) -> Any:
    """The class or function at a user's import path, such as my_package.models.Net."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{what} {path!r} could not be imported: {brief(error)}") from error


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote inside one of ours."""
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    return (f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first)[:300]
