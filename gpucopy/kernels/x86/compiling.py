"""How Numba compiles the kernels, and keeps them on disk between runs."""

import contextlib
import functools
import hashlib
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features


def _target_instructions() -> frozenset[str]:
    """The instruction sets that Numba compiles for, by LLVM's names."""
    config: Any = numba.config
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    instructions = frozenset(name[1:] for name in features.split(",") if name.startswith("+"))
    if config.DISABLE_JIT or "avx2" not in instructions:
        raise ImportError("Numba is set not to compile for AVX2")  # LLVM would abort the process
    return instructions


INSTRUCTIONS = _target_instructions()

# The kernels allocate nothing, so they need no reference counts (NRT), which cost an atomic operation for every row.
_jit: Any = functools.partial(numba.njit, _nrt=False, error_model="numpy", no_cfunc_wrapper=True)

inlined = _jit(forceinline=True, no_cpython_wrapper=True)  # marks a function that only kernels call


def kernel(function: Any) -> Callable[..., Any]:
    """Marks a function that Python calls, on contiguous arrays and from any thread. Each mix of dtypes is compiled."""
    variants = {}
    lock = threading.Lock()

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        dtypes = tuple([getattr(argument, "dtype", None) for argument in arguments])
        with lock:
            if dtypes not in variants:
                variants[dtypes] = _compile(function, tuple(map(numba.typeof, arguments)))
        return variants[dtypes](*arguments)

    return call


def _compile(function: Any, signature: tuple) -> Any:
    # Numba names its files after the function. It would miss a change in another module, and two processes that
    # compile different variants at once can overwrite each other's code. So each variant gets a name of its own.
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(repr((sources, signature, sorted(INSTRUCTIONS))).encode())
    variant = types.FunctionType(function.__code__, function.__globals__)
    variant.__qualname__ += digest.hexdigest()[:16]

    compiled = _jit(variant, nogil=True)
    try:
        compiled.enable_caching()
        compiled.compile(signature)
    except Exception:  # nowhere to write, a full disk or a damaged file: the copy on disk only saves time
        with contextlib.suppress(OSError):
            compiled.recompile()  # which drops that copy
        compiled = _jit(variant, nogil=True)
        compiled.compile(signature)
    compiled.disable_compile()
    return compiled
