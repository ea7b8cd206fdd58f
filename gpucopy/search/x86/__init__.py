"""The tuned search on x86, compiled by Numba. Only `hardware.runs_numba` machines may import it."""
