"""Seeded randomness that leaves the caller's generators as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and torch for a block, then put every generator back, even after an error."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def seeded_sample(population: int, size: int, seed: int | tuple[int, ...]) -> torch.Tensor:
    """Up to `size` distinct indices in rising order, the same on every device."""
    return torch.from_numpy(np.sort(np.random.default_rng(seed).choice(population, min(size, population), False)))
