"""Nearest neighbours by what images look like: retrieve by coarse descriptors, then verify by correlation."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gpucopy import distributed
from gpucopy.features import map_rows, place
from gpucopy.hardware import tiling
from gpucopy.search import Index, Neighbours

SIDE, SHIFT = 32, 3  # a thumbnail's side, and the largest shift tried
WINDOW = SIDE - 2 * SHIFT
FLAT = 2.0  # a window with less band-passed energy than this, in grey levels, matches nothing


@functools.cache
def _blur(sigma: float, device: torch.device) -> Tensor:
    at = torch.arange(SIDE, dtype=torch.float32, device=device)
    weights = torch.exp(-(at[:, None] - at).square() / (2 * sigma**2))
    return weights / weights.sum(1, keepdim=True)


def _luminance(thumbnails: Tensor) -> Tensor:
    red, green, blue = thumbnails.float().unbind(1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _band(luminance: Tensor, fine: float, coarse: float) -> Tensor:
    """A difference of Gaussians: noise and JPEG lie above the band, lighting below it."""
    sharp, soft = _blur(fine, luminance.device), _blur(coarse, luminance.device)
    return sharp @ luminance @ sharp.T - soft @ luminance @ soft.T


def layout(thumbnails: Tensor) -> Tensor:
    """An 8 × 8 sketch, which survives blur and noise."""
    return normalize(_band(_luminance(thumbnails), 1.0, 6.0).view(-1, 8, 4, 8, 4).mean((2, 4)).flatten(1))


def spectrum(thumbnails: Tensor) -> Tensor:
    """Low Fourier magnitudes, which shifts leave alone, combined so that mirroring does too."""
    at = torch.arange(SIDE, dtype=torch.float32, device=thumbnails.device)
    taper = torch.sin((torch.minimum(at + 1, SIDE - at) / 10).clamp(max=1) * torch.pi / 2).square()
    angles = at[:8, None] * at * (2 * torch.pi / SIDE)
    waves = torch.cat([angles.cos(), angles.sin()]) * taper
    parts = (waves @ _band(_luminance(thumbnails), 0.5, 3.0) @ waves.T).view(-1, 2, 8, 2, 8)
    (cos_cos, cos_sin), (sin_cos, sin_sin) = (half.unbind(2) for half in parts.unbind(1))
    rightward = torch.hypot(cos_cos - sin_sin, cos_sin + sin_cos).sqrt()
    leftward = torch.hypot(cos_cos + sin_sin, cos_sin - sin_cos).sqrt()
    return normalize(
        torch.cat([(rightward + leftward).flatten(1), (rightward - leftward)[:, 1:, 1:].abs().flatten(1)], 1)
    )


def _detail(thumbnails: Tensor) -> Tensor:
    return _band(_luminance(thumbnails), 1.0, 2.5)


def _centre_window(thumbnails: Tensor) -> Tensor:
    return _detail(thumbnails)[:, SHIFT:-SHIFT, SHIFT:-SHIFT].flatten(1).half()


def mismatch(thumbnails: Tensor, windows: Tensor) -> Tensor:
    """√(1 − r) for each image and each of its (m, c) candidates' windows; r is the best over shifts and mirroring."""
    detail = _detail(thumbnails)
    views = torch.stack([detail, detail.flip(2)], 1).unfold(2, WINDOW, 1).unfold(3, WINDOW, 1)
    views, windows = views.reshape(len(detail), -1, WINDOW**2), windows.float()
    products = (windows @ views.mT).div_(views.norm(dim=2).clamp(min=FLAT)[:, None])
    return (1 - products.amax(2) / windows.norm(dim=2).clamp(min=FLAT)).clamp(min=0).sqrt()


def _describe(describe: Callable[[Tensor], Tensor], thumbnails: Tensor, device: torch.device) -> Tensor:
    step = 8 * tiling(device).matched
    return place(map_rows(lambda part: describe(part.to(device)).to(thumbnails.device), thumbnails, step), device)


class PixelIndex:
    """About 2 kB for each image. Call it under `exact_math`."""

    def __init__(self, thumbnails: Tensor, backend: str, device: torch.device) -> None:
        self.device = device
        self.layouts = Index(_describe(layout, thumbnails, device), backend, device)
        self.spectra = Index(_describe(spectrum, thumbnails, device), backend, device)
        self.windows = _describe(_centre_window, thumbnails, device)

    def search(self, thumbnails: Tensor, k: int, suggested: Tensor | None = None) -> Neighbours:
        """The k best verified candidates of each image. `suggested` adds candidates from elsewhere."""
        sketches, few = _describe(layout, thumbnails, self.device), max(k // 2, min(k, 2))
        routes = [
            self.spectra.search(_describe(spectrum, thumbnails, self.device), k).indices,
            self.layouts.search(sketches, few).indices,
            self.layouts.search(sketches.view(-1, 8, 8).flip(2).flatten(1), few).indices,
        ]
        candidates = torch.cat(routes + ([] if suggested is None else [suggested[:, :few]]), 1).sort(1).values
        mine, step = distributed.share(len(candidates)), tiling(self.device).matched
        distances = torch.empty(candidates[mine].shape, dtype=torch.float32, device=self.device)
        for images, rows, out in zip(
            *(part.split(step) for part in (thumbnails[mine], candidates[mine], distances)), strict=True
        ):
            if len(rows):
                windows = self.windows.index_select(0, rows.flatten().to(self.windows.device)).to(self.device)
                out[:] = mismatch(images.to(self.device), windows.unflatten(0, rows.shape))
        distances = distributed.gather(distances).double()
        distances[:, 1:].masked_fill_(candidates[:, 1:] == candidates[:, :-1], torch.inf)  # found by two routes
        distances, order = distances.sort(dim=1, stable=True)
        return Neighbours(distances[:, :k], candidates.gather(1, order[:, :k]))
