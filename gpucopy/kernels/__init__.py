"""Hand-written kernels: `cuda` in Triton, and `x86` in Numba. Nothing else in gpucopy imports either compiler.

Every kernel names its plain twin, the torch code that gives the same result and takes over if the kernel fails.
"""
