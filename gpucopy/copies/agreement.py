"""Measures, place by place, whether two aligned images show the same picture.

Two signals are compared by their local correlation: band-passed luminance, and its gradient *along* the dominant edge.
The second tells a copy from a look-alike, since any two smooth outlines that coincide match across the edge.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from gpucopy.copies.filters import Band, blur, gradients, in_parts

# The local correlation at which a place starts to agree, and at which it agrees fully.
AGREES_FROM, AGREES_FULLY = 0.5, 0.9
CONFLICTS_BELOW = 0.6
# Energies are in squared grey levels. Rounding to 8 bits alone leaves about 0.01.
FLAT = 0.25
# Unshared texture below the first is always put down to noise or JPEG, and above the second never.
# The second is what the band-pass leaves of Gaussian noise with σ = 20 grey levels.
FAINTEST_CONFLICT, LOUDEST_NOISE = 3.0, 16.0
STRUCTURE = 0.03  # the along-edge energy of a structured place, over the texture energy around it
NOISE_MARGIN = 8.0  # how many times the pair's usual difference a conflict must be

# Two images are one picture only if no more than this share of the frame conflicts, and this much of it overlaps.
STRAY_CONFLICT, WHOLE_OVERLAP = 0.005, 2 / 3


class Scale(NamedTuple):
    side: int  # of the images, in pixels
    band: Band
    window: float  # the standard deviation of a place's Gaussian window, in pixels
    places: int  # along each side


@dataclass(frozen=True)
class Comparison:
    """Local second moments, each (pairs, 2, places, places): of the band-passed luminance, then of its gradient."""

    first: Tensor
    second: Tensor
    cross: Tensor
    overlap: Tensor  # (pairs, places, places): how much of each place both images cover

    @property
    def correlation(self) -> Tensor:
        return _correlation(self.cross, self.first, self.second)

    @property
    def agreement(self) -> Tensor:
        """(pairs, places, places), from 0 to 1: both images have texture there, and both signals correlate."""
        degree = (self.correlation.amin(1) - AGREES_FROM) / (AGREES_FULLY - AGREES_FROM)
        has_texture = torch.minimum(self.first[:, 0], self.second[:, 0]) > FLAT
        return degree.clamp(0, 1) * has_texture

    @property
    def is_structured(self) -> Tensor:
        """bool (pairs, places, places): the places with corners, curves or grain, not just a smooth outline near by."""
        texture, along_edge = torch.minimum(self.first, self.second).unbind(1)
        strongest_near_by = max_pool2d(texture, kernel_size=3, stride=1, padding=1)
        return along_edge > STRUCTURE * strongest_near_by

    @property
    def conflict(self) -> Tensor:
        """(pairs,): the share of the frame where one image has texture that the other lacks, and noise cannot explain.

        The noise is judged by the quietest third of the places. So on a clean form, a faint entry conflicts.
        """
        correlation = self.correlation
        energy = torch.maximum(self.first, self.second)
        unshared = energy * (1 - correlation.clamp(min=0).square())
        unshared_in_overlap = unshared.masked_fill(self.overlap[:, None] < 0.5, torch.inf)
        noise = unshared_in_overlap.flatten(2).sort().values[:, :, self.overlap[0].numel() // 3]
        threshold = (NOISE_MARGIN * noise).clamp(FAINTEST_CONFLICT, LOUDEST_NOISE)[:, :, None, None]
        conflicts = (correlation < CONFLICTS_BELOW) & (energy > threshold)
        return conflicts.any(1).float().mean((1, 2))

    @property
    def mismatch(self) -> Tensor:
        """(pairs, 2): √(1 − r) of each signal, with r taken over the whole overlap."""
        totals = (moment.sum((2, 3)) for moment in (self.cross, self.first, self.second))
        return (1 - _correlation(*totals)).clamp(min=0).sqrt()

    @property
    def fineness(self) -> Tensor:
        """(pairs,): the along-edge energy over the texture's. A gradient has little, however widely it is spread."""
        texture, along_edge = self.second.sum((2, 3)).unbind(1)
        return along_edge / texture.clamp(min=1e-6)

    @property
    def structured_area(self) -> Tensor:
        """(pairs,): the share of the frame over which corners and curves are spread; 0.13 for a handwritten 1.

        It is the participation ratio (Σe)² / (n Σe²) of the along-edge energy e.
        """
        energy = self.second[:, 1].flatten(1)
        return energy.mean(1).square() / energy.square().mean(1).clamp(min=1e-6)


def _correlation(cross: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return cross * (first * second).clamp(min=1e-6).rsqrt()


def compare(first: Tensor, second: Tensor, overlap: Tensor, scale: Scale) -> Comparison:
    """Takes two aligned batches of luminance (pairs, s, s), and a mask of that shape that is 1 where both are valid."""
    moments_of = functools.partial(_local_moments, scale=scale)
    return Comparison(*in_parts(moments_of, first, second, overlap, values_each=scale.side**2))


def _local_moments(first: Tensor, second: Tensor, overlap: Tensor, scale: Scale) -> tuple[Tensor, ...]:
    """The fields of a `Comparison`."""

    def local_mean(values: Tensor) -> Tensor:
        return blur(values, scale.window, scale.places)

    interior = blur(overlap, sigma=0.8).ge_(0.98)  # the overlap's rim is a blend with whatever surrounds it
    # Normalised convolution (Knutsson and Westin 1993), so that what lies outside does not bleed in.
    images = torch.stack([first, second]) * interior
    fine, coarse = (blur(images, sigma).div_(blur(interior, sigma).clamp_(min=1e-6)) for sigma in scale.band)
    texture = fine.sub_(coarse)
    dx, dy = (each.mul_(interior) for each in gradients(texture))
    texture *= interior

    def structure_tensor(one: int, other: int) -> Tensor:
        """(3, pairs, places, places): the local means of the gradients' products xx, xy and yy."""
        mixed = dx[one] * dy[one] if one == other else (dx[one] * dy[other] + dy[one] * dx[other]) / 2
        return torch.stack([local_mean(dx[one] * dx[other]), local_mean(mixed), local_mean(dy[one] * dy[other])])

    tensors = {ends: structure_tensor(*ends) for ends in ((0, 0), (1, 1), (0, 1))}
    along_edge = _along_edge_weights(tensors[0, 0], tensors[1, 1])
    moments = [
        torch.stack([local_mean(texture[one] * texture[other]), (along_edge * tensor).sum(0)], dim=1)
        for (one, other), tensor in tensors.items()
    ]
    return *moments, local_mean(overlap)


def _along_edge_weights(first: Tensor, second: Tensor) -> Tensor:
    """The weights of xx, xy and yy that give the energy along the edge that two structure tensors share.

    They are doubled, which gives noise about the same energy in both signals.
    """
    xx, xy, yy = sum(tensor / (tensor[0] + tensor[2] + 1e-3) for tensor in (first, second))  # type: ignore[misc]
    double_angle = torch.atan2(2 * xy, xx - yy)  # of the direction across the edge
    return torch.stack([1 - double_angle.cos(), -2 * double_angle.sin(), 1 + double_angle.cos()])
