"""What the Numba kernels are made of. Only machines that pass `hardware.runs_numba` may import it."""
