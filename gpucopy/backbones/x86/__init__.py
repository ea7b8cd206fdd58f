"""DINOv2's products in 16-bit integers, compiled by Numba. Only `hardware.runs_numba` machines may import it."""
