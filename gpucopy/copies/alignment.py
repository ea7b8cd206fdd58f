"""Refines a transform until two images coincide.

This is the inverse compositional form of Lucas and Kanade's method (Baker and Matthews 2004). Each Gauss–Newton step
solves (JᵀWJ) Δ = JᵀW e for the six affine parameters, where e is the difference of the two band-passed images after
matching their local contrast. The weight W of a place is its fit, the fourth power of its local correlation, so only
the parts that agree pull.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpucopy.copies.filters import Band, band_pass, blur, gradients, in_parts, pixel_centres, warp

WINDOW = 2.0  # the standard deviation, in pixels, of the neighbourhood that a local correlation is taken over
NOISE = 1.0  # squared grey levels added to each local energy, so that flat parts correlate with nothing
DAMPING = 1e-3


def refine(queries: Tensor, candidates: Tensor, transforms: Tensor, band: Band, steps: int) -> tuple[Tensor, ...]:
    """Takes luminance (pairs, s, s) and transforms (pairs, 3, 3) from the queries to the candidates.

    Returns better transforms, and the mean fit (pairs,) before the last step.
    """
    refine_part = functools.partial(_refine, band=band, steps=steps)
    return in_parts(refine_part, queries, candidates, transforms, values_each=queries.shape[-1] ** 2)


def _refine(queries: Tensor, candidates: Tensor, transforms: Tensor, band: Band, steps: int) -> tuple[Tensor, Tensor]:
    side, device = queries.shape[-1], queries.device
    template = band_pass(queries, band)
    template_energy = _local_mean(template.square()) + NOISE
    slopes = torch.stack(gradients(template), dim=1).flatten(2) * (side / 2)  # (pairs, 2, s²), by frame coordinates
    centres = pixel_centres(side, device)
    jacobian = (slopes[:, :, None] * centres.T.contiguous()).flatten(1, 2)  # (pairs, 6, s²)
    identity = torch.eye(6, dtype=torch.float32, device=device)

    for _ in range(steps):
        values, overlap = warp(candidates, transforms, side)
        warped = band_pass(values, band).mul_(overlap)
        energy = _local_mean(warped.square()) + NOISE
        correlation = (_local_mean(template * warped) * (template_energy * energy).rsqrt()).clamp(min=0)

        fit = correlation.pow(4)
        weights = _doubled(fit / template_energy)
        gains = _doubled((template_energy / energy).sqrt())
        errors = (warped * gains - template).view(-1, side**2, 1)
        weighted = jacobian * (weights * overlap).view(-1, 1, side**2)
        hessian = weighted @ jacobian.mT
        damping = DAMPING * (hessian.diagonal(dim1=1, dim2=2).mean(1) + 1)
        change = torch.linalg.solve_ex(hessian + damping[:, None, None] * identity, weighted @ errors).result
        transforms = transforms - transforms @ pad(change.view(-1, 2, 3), (0, 0, 0, 1))
    return transforms, fit.mean((1, 2))


def _local_mean(values: Tensor) -> Tensor:
    return blur(values, WINDOW, new_side=values.shape[-1] // 2)


def _doubled(maps: Tensor) -> Tensor:
    """Back to the images' size, from that of `_local_mean`."""
    return blur(maps, sigma=0.3, new_side=2 * maps.shape[-1])
