"""Real images that need no download: tiles of the photographs in photographs/, whose README gives their credits."""

from pathlib import Path

import numpy as np
from PIL import Image

LEAST_CONTRAST = 6  # a tile's standard deviation, in grey levels


def photo_tiles(side: int) -> np.ndarray:
    """uint8 (n, side, side, 3), shuffled. No two overlap, and blank ones are left out."""
    pieces = []
    for path in sorted((Path(__file__).parent / "photographs").glob("*.webp")):
        with Image.open(path) as picture:
            photo = np.asarray(picture.convert("RGB"))
        rows, columns = photo.shape[0] // side, photo.shape[1] // side
        grid = photo[: rows * side, : columns * side].reshape(rows, side, columns, side, 3)
        pieces.append(grid.swapaxes(1, 2).reshape(-1, side, side, 3))
    tiles = np.concatenate(pieces)
    contrasts = tiles.mean(3).std((1, 2))
    return np.random.default_rng(0).permutation(tiles[contrasts > LEAST_CONTRAST])
