"""Two half-moons, and a generator that copies twenty training points while it underfits the rest."""

import numpy as np


def two_moons(count: int, noise: float, rng: np.random.Generator) -> np.ndarray:
    angles, lower = rng.uniform(0, np.pi, count), rng.random(count) < 0.5
    arcs = np.stack([np.cos(angles), np.sin(angles)], 1)
    return np.where(lower[:, None], [1, 0.5] - arcs, arcs) + rng.normal(0, noise, (count, 2))


def copying_mixture(train: np.ndarray, rho: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """With probability ρ, within 0.02 of one of the first 20 training points; otherwise within 0.25 of any."""
    copies = rng.random(count) < rho
    centres = train[rng.integers(0, np.where(copies, 20, len(train)))]
    radii, angles = np.where(copies, 0.02, 0.25) * np.sqrt(rng.random(count)), rng.uniform(0, 2 * np.pi, count)
    return centres + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
