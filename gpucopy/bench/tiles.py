"""Real images that need no download: tiles of the public-domain and CC0 photographs in scikit-image."""

import numpy as np
from skimage import data

_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "camera", "coins", "brick")


def photo_tiles(side: int) -> np.ndarray:
    """uint8 (n, side, side, 3), shuffled. No two overlap, and blank ones are left out."""
    pieces = []
    for name in _PHOTOGRAPHS:
        photo = getattr(data, name)()
        photo = photo if photo.ndim == 3 else np.stack([photo] * 3, 2)
        rows, columns = photo.shape[0] // side, photo.shape[1] // side
        grid = photo[: rows * side, : columns * side].reshape(rows, side, columns, side, 3)
        pieces.append(grid.swapaxes(1, 2).reshape(-1, side, side, 3))
    tiles = np.concatenate(pieces)
    return np.random.default_rng(0).permutation(tiles[tiles.mean(3).std((1, 2)) > 6])
