"""Hand-written kernels: `cuda` in Triton, and `x86` in Numba. Nothing else in gpucopy imports either compiler.

Every kernel names its reference implementation: the torch code that gives the same result, and that takes over if the
kernel fails.
"""
