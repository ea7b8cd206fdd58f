"""Seeded randomness that leaves the caller's generators as they were."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and torch for a block, then put every generator back, even after an error."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        random.seed(seed)

        restore.callback(np.random.set_state, np.random.get_state())
        np.random.seed(seed % 2**32)

        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)

        if torch.cuda.is_initialized():  # only this process's GPU: asking for the others would start them up
            gpu = torch.cuda.current_device()
            restore.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(gpu), gpu)
            torch.cuda.manual_seed(seed)

        if torch.backends.mps.is_available():  # Apple's GPU
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        yield


def seeded_sample(population: int, size: int, seed: int | tuple[int, ...]) -> torch.Tensor:
    """Up to `size` distinct indices in rising order, the same on every device."""
    chosen = np.random.default_rng(seed).choice(population, min(size, population), replace=False)
    return torch.from_numpy(np.sort(chosen))
