"""Two half-moons, and a generator that copies twenty training points while it underfits the rest."""

import numpy as np


def two_moons(count: int, noise: float, rng: np.random.Generator) -> np.ndarray:
    """Points (count, 2) on two interlocking half circles, with Gaussian noise."""
    upper = _on_unit_circle(rng.uniform(0, np.pi, count))
    lower = [1, 0.5] - upper
    is_lower = rng.random(count) < 0.5
    return np.where(is_lower[:, None], lower, upper) + rng.normal(0, noise, (count, 2))


def copying_mixture(train: np.ndarray, rho: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """With probability ρ, within 0.02 of one of the first 20 training points; otherwise within 0.25 of any."""
    is_copy = rng.random(count) < rho
    centres = train[rng.integers(0, np.where(is_copy, 20, len(train)))]
    radii = np.where(is_copy, 0.02, 0.25) * np.sqrt(rng.random(count))  # the root spreads points evenly over a disc
    return centres + radii[:, None] * _on_unit_circle(rng.uniform(0, 2 * np.pi, count))


def _on_unit_circle(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], 1)
