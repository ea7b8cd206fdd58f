"""How the kernels are compiled, and kept on disk between runs."""

import contextlib
import functools
import hashlib
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from gpucopy.hardware import jit_instructions

# The kernels allocate nothing, so they need no reference counts, which cost an atomic operation for every row taken.
_jit: Any = functools.partial(numba.njit, _nrt=False, error_model="numpy", no_cfunc_wrapper=True)

helper = _jit(forceinline=True, no_cpython_wrapper=True)


def entry(function: Any) -> Callable[..., Any]:
    """A kernel that threads can call at once, on contiguous arrays. It is compiled for each mix of their dtypes."""
    kernels, lock = {}, threading.Lock()

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        dtypes = tuple([getattr(each, "dtype", None) for each in arguments])
        with lock:
            if dtypes not in kernels:
                kernels[dtypes] = _compile(function, tuple(map(numba.typeof, arguments)))
        return kernels[dtypes](*arguments)

    return call


def _compile(function: Any, signature: tuple) -> Any:
    # Numba names its files after the function. It would miss a change in another module, and two processes that
    # compile different variants at once can overwrite each other's code. So each variant gets a name of its own.
    folders = Path(__file__).parent, Path(function.__code__.co_filename).parent
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py"))]
    digest = hashlib.sha256(repr((sources, signature, sorted(jit_instructions()))).encode())
    variant = types.FunctionType(function.__code__, function.__globals__)
    variant.__qualname__ += digest.hexdigest()[:16]
    kernel = _jit(variant, nogil=True)
    try:
        kernel.enable_caching()
        kernel.compile(signature)
    except Exception:  # nowhere to write, a full disk or a damaged file: the copy on disk only saves time
        with contextlib.suppress(OSError):
            kernel.recompile()  # which drops that copy
        kernel = _jit(variant, nogil=True)
        kernel.compile(signature)
    kernel.disable_compile()
    return kernel
