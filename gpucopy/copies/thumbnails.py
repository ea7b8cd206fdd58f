"""Descriptors of 32 × 32 thumbnails, uint8 (n, 3, 32, 32), and the distance between two of them."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from gpucopy.copies.filters import Band, band_pass
from gpucopy.embedding.details import to_luminance

SIDE = 32
BAND = Band(1.0, 4.0)  # wide, because a model's first copies are blurred
SHIFT = 3  # the largest shift tried, in pixels
WINDOW = SIDE - 2 * SHIFT
FLAT = 2.0  # a window whose band-passed values have a smaller norm than this, in grey levels, matches nothing
FREQUENCIES = 8  # of the spectrum, along each axis


def layout(thumbnails: Tensor) -> Tensor:
    """(n, 64): an 8 × 8 sketch of unit length, which survives blur and noise."""
    smooth = band_pass(to_luminance(thumbnails), Band(1.0, 6.0))
    return normalize(avg_pool2d(smooth, 4).flatten(1))


def colours(thumbnails: Tensor) -> Tensor:
    """(n, 48): the mean colours of 4 × 4 blocks, in grey levels."""
    return avg_pool2d(thumbnails.float(), SIDE // 4).flatten(1)


def quadrants(thumbnails: Tensor) -> Tensor:
    """(4 n, 64): a sketch of unit length for each quarter of the frame, which the other quarters leave alone."""
    half = SIDE // 2
    quarters = to_luminance(thumbnails).unfold(1, half, half).unfold(2, half, half).reshape(-1, half, half)
    return normalize(avg_pool2d(band_pass(quarters, Band(0.7, 2.5)), 2).flatten(1), eps=FLAT)


def spectrum(thumbnails: Tensor) -> Tensor:
    """(n, 113): the roots of the low Fourier magnitudes, which a shift leaves alone, as a vector of unit length.

    Mirroring swaps the frequencies (v, u) and (v, −u), so only their sum and the size of their difference are kept.
    """
    pixels = torch.arange(SIDE, dtype=torch.float32, device=thumbnails.device)
    to_border = torch.minimum(pixels + 1, SIDE - pixels)
    taper = torch.sin((to_border / 10).clamp(max=1) * torch.pi / 2).square()  # a Tukey window
    angles = pixels[:FREQUENCIES, None] * pixels * (2 * torch.pi / SIDE)
    waves = torch.cat([angles.cos(), angles.sin()]) * taper

    coefficients = waves @ band_pass(to_luminance(thumbnails), Band(0.5, 3.0)) @ waves.T
    (cos_cos, cos_sin), (sin_cos, sin_sin) = (half.chunk(2, dim=2) for half in coefficients.chunk(2, dim=1))
    rightward = torch.hypot(cos_cos - sin_sin, cos_sin + sin_cos).sqrt()
    leftward = torch.hypot(cos_cos + sin_sin, cos_sin - sin_cos).sqrt()
    sums = (rightward + leftward).flatten(1)
    differences = (rightward - leftward)[:, 1:, 1:].abs().flatten(1)  # zero on the axes
    return normalize(torch.cat([sums, differences], dim=1))


def centre_window(thumbnails: Tensor) -> Tensor:
    """float16 (n, 26²): what `shifted_distances` needs of a candidate."""
    centres = band_pass(to_luminance(thumbnails), BAND)[:, SHIFT:-SHIFT, SHIFT:-SHIFT].flatten(1)
    return normalize(centres, eps=FLAT).half()


def shifted_distances(queries: Tensor, centres: Tensor) -> Tensor:
    """√(1 − r), where r is the best correlation of band-passed luminance over shifts and mirroring.

    Takes the luminance of queries (m, 32, 32), and their candidates' centre windows (m, c, 26²). Returns (m, c).
    """
    texture = band_pass(queries, BAND)
    both_ways = torch.stack([texture, texture.flip(2)], dim=1)
    windows = both_ways.unfold(2, WINDOW, 1).unfold(3, WINDOW, 1).reshape(len(queries), -1, WINDOW**2)
    products = centres.float() @ windows.mT  # (m, c, shifts)
    correlations = products.div_(windows.norm(dim=2).clamp(min=FLAT)[:, None]).amax(2)
    return (1 - correlations).clamp(min=0).sqrt()
