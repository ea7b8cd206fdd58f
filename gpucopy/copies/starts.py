"""Rough transforms from a query to a candidate, for `alignment.refine` to start from."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from gpucopy.copies.filters import Band, band_pass, blur, in_parts, pixel_centres, scalings, shrink, warp
from gpucopy.hardware import tiling


class Starts(NamedTuple):
    transforms: Tensor  # (pairs, 3, 3)
    strengths: Tensor  # (pairs,): higher is more promising; comparable only within one method


class Scan(NamedTuple):
    """Which zooms, turns and shifts `by_correlation` tries, with and without mirroring."""

    zooms: tuple[float, ...]  # the query's side over the candidate's
    side: int  # of an image, in pixels
    canvas: int  # the side of the area that it is shifted in


# The query is the candidate's whole frame, squeezed into any shape.
SAME_FRAME = Scan(zooms=(1.0,), side=24, canvas=24)
# The query keeps the candidate's proportions. Refinement bridges the 9% between two zooms.
ZOOMED = Scan(zooms=tuple(1.09**power for power in range(-10, 4)), side=38, canvas=48)

SCAN_BAND = Band(0.5, 2.0)
FAINT = 4.0  # texture with less energy than this, in squared grey levels, is not amplified to full contrast

PATCH_GRID = 16
MATCHES = 48  # the most confident patch matches, which alone vote
HYPOTHESES = 96  # pairs of those matches that are tried, each with and without mirroring
TEMPERATURE = 0.07
TOLERANCE = 1.5 * 2 / PATCH_GRID  # a match agrees with a transform within a patch and a half
LARGEST_ZOOM = 3.0


def to_true_shape(aspect_ratios: Tensor) -> Tensor:
    """The transforms (n, 3, 3) from a frame's coordinates to undistorted ones in which it has the same area."""
    stretch = aspect_ratios.sqrt()
    return scalings(stretch, 1 / stretch)


def by_correlation(
    queries: Tensor, candidates: Tensor, query_rows: Tensor, scan: Scan, aspects: tuple[Tensor, Tensor] | None = None
) -> Starts:
    """For each pair, the best of all shifts of a few zoomed and turned versions, by cross-correlation through the FFT.

    Takes luminance (m, s, s) and (pairs, s, s), and each pair's query. `aspects` are those two sets' aspect ratios.
    """
    zooms, versions = _versions(scan.zooms, queries.device)
    identity = zooms.new_ones(1)
    query_shapes, candidate_shapes = map(to_true_shape, aspects or (identity, identity))
    query_shapes = query_shapes.expand(len(queries), 3, 3)[:, None]
    from_candidates = candidate_shapes.expand(len(candidates), 3, 3)

    step = max(1, 2 * tiling(queries.device).values // (len(versions) * scan.canvas**2))
    parts = zip(queries.split(step), (zooms @ query_shapes).split(step), strict=True)
    query_spectra = torch.cat([_spectra_of_versions(*part, scan) for part in parts])  # (m, v, canvas, canvas / 2 + 1)
    candidate_spectra = torch.fft.rfft2(_draw(candidates, from_candidates[:, None], scan))

    peaks = []
    for rows, spectra in zip(query_rows.split(step), candidate_spectra.split(step), strict=True):
        products = query_spectra.index_select(0, rows).mul_(spectra)
        correlations = torch.fft.irfft2(products, s=(scan.canvas, scan.canvas)).flatten(2)
        version = correlations.amax(2).argmax(1)  # in two steps, as argmax is slow on a CPU
        strength, place = correlations[torch.arange(len(rows), device=rows.device), version].max(1)
        peaks.append((strength, version, place))
    strengths, version, place = map(torch.cat, zip(*peaks, strict=True))

    half = scan.canvas // 2
    shifts = (torch.stack([place % scan.canvas, place // scan.canvas], dim=1) + half) % scan.canvas - half
    to_canvas = versions[version] @ query_shapes[query_rows, 0]
    to_canvas[:, :2, 2] = shifts * (2 / scan.side)
    return Starts(_inverse(from_candidates) @ to_canvas, strengths)


@functools.cache
def _versions(zooms: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The transforms of the zooms alone (z, 3, 3), and of all versions (v, 3, 3) in `_spectra_of_versions`' order."""
    factors = torch.tensor(zooms, dtype=torch.float32, device=device)
    zoomed = scalings(factors, factors)
    quarter_turn = factors.new_tensor([[0, 1, 0], [-1, 0, 0], [0, 0, 1]])
    turned = torch.stack([quarter_turn.matrix_power(turns) for turns in (1, 2, 3)])
    unmirrored = torch.cat([zoomed, turned])
    return zoomed, torch.cat([unmirrored, factors.new_tensor([-1, 1, 1]).diag() @ unmirrored])


def _spectra_of_versions(queries: Tensor, zoomed_to_canvas: Tensor, scan: Scan) -> Tensor:
    """Only the zooms are drawn. Turning or mirroring a canvas just reorders its pixels."""
    zoomed = _draw(queries, zoomed_to_canvas, scan)
    zoomed /= (zoomed.square().sum((2, 3), keepdim=True) + 1).sqrt()
    turned = [zoomed[:, scan.zooms.index(1), None].rot90(turns, (2, 3)) for turns in (1, 2, 3)]
    unmirrored = torch.cat([zoomed, *turned], dim=1)
    return torch.fft.rfft2(torch.cat([unmirrored, unmirrored.flip(3)], dim=1)).conj_physical_()


def _draw(images: Tensor, to_canvas: Tensor, scan: Scan) -> Tensor:
    """Each image under each of its transforms (n, v, 3, 3), with its contrast evened out, and zero around it."""
    from_canvas = _inverse(to_canvas)
    from_canvas[..., :2, :2] *= scan.canvas / scan.side
    values, inside = warp(shrink(images, min(scan.side, images.shape[-1])), from_canvas, scan.canvas)
    texture = band_pass(values, SCAN_BAND).mul_(inside)
    return texture * blur(texture.square(), sigma=2.0).add_(FAINT).rsqrt_()


def _inverse(transforms: Tensor) -> Tensor:
    return torch.linalg.inv_ex(transforms).inverse  # unlike inv, it does not wait for a GPU


def by_patches(query_patches: Tensor, candidate_patches: Tensor, aspects: tuple[Tensor, Tensor]) -> Starts:
    """For each pair, the transform that most matching patches agree on, by RANSAC (Fischler and Bolles 1981).

    Takes patch tokens (pairs, 256, d) and aspect ratios (pairs,). Unlike `by_correlation`, it finds any rotation.
    """
    patch_pairs = PATCH_GRID**4
    query_ends, candidate_ends = in_parts(
        _match_patches, query_patches, candidate_patches, values_each=patch_pairs // 4
    )

    query_shapes, candidate_shapes = map(to_true_shape, aspects)
    centres = pixel_centres(PATCH_GRID, query_patches.device)
    points = centres[query_ends] @ query_shapes  # (pairs, matches, 3)
    targets = centres[candidate_ends] @ candidate_shapes
    transforms, support = in_parts(_best_similarity, points, targets, values_each=patch_pairs // 16)
    transforms = _fit_affine(points, targets, transforms)
    return Starts(_inverse(candidate_shapes) @ transforms @ query_shapes, support)


def _match_patches(query_patches: Tensor, candidate_patches: Tensor) -> tuple[Tensor, Tensor]:
    """The two ends (pairs, matches) of the most confident matches.

    Confidence is the dual softmax of the cosines (Rocco et al. 2018), so one patch of sky among many counts little.
    """
    cosines = normalize(query_patches, dim=2) @ normalize(candidate_patches, dim=2).mT
    weights = cosines.sub_(1).div_(TEMPERATURE).exp_()
    confidence = (weights / weights.sum(1, keepdim=True)).mul_(weights).div_(weights.sum(2, keepdim=True))
    query_ends = confidence.amax(2).topk(MATCHES).indices
    their_rows = confidence.gather(1, query_ends[:, :, None].expand(-1, -1, confidence.shape[2]))
    return query_ends, their_rows.argmax(2)


def _best_similarity(points: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The similarity transform (pairs, 3, 3) through two matches that the others support most, and that support."""
    first, second = _two_matches(points.device)
    sources = torch.complex(points[..., 0], points[..., 1])
    sources = torch.stack([sources, -sources.conj()], dim=1)  # as they are, and mirrored: (pairs, 2, matches)
    goals = torch.complex(targets[..., 0], targets[..., 1])[:, None]
    # In complex numbers, a similarity is z → factor × z + shift.
    factors = (goals[..., first] - goals[..., second]) / (sources[..., first] - sources[..., second])
    shifts = goals[..., first] - factors * sources[..., first]  # (pairs, 2, hypotheses)

    mirror = points.new_tensor([1.0, -1.0])[:, None]
    x_rows = torch.stack([mirror * factors.real, -factors.imag, shifts.real], dim=3).flatten(1, 2)
    y_rows = torch.stack([mirror * factors.imag, factors.real, shifts.imag], dim=3).flatten(1, 2)
    x_errors = (x_rows @ points.mT).sub_(targets[:, None, :, 0])
    y_errors = (y_rows @ points.mT).sub_(targets[:, None, :, 1])
    squared_errors = x_errors.square_().add_(y_errors.square_())  # (pairs, 2 × hypotheses, matches)

    zooms = factors.abs().flatten(1).clamp(min=1e-6)
    support = squared_errors.div_(-(TOLERANCE**2) * zooms.clamp(max=1)[..., None]).add_(1).clamp_(min=0).sum(2)
    support *= zooms.log().abs() < math.log(LARGEST_ZOOM)
    most, best = support.max(1)
    pairs = torch.arange(len(points), device=points.device)
    transforms = pad(torch.stack([x_rows[pairs, best], y_rows[pairs, best]], dim=1), (0, 0, 0, 1))
    transforms[:, 2, 2] = 1
    return transforms, most


@functools.cache
def _two_matches(device: torch.device) -> tuple[Tensor, Tensor]:
    """Fixed in place of RANSAC's random draws, so that a pair's result depends on nothing else."""
    numbers = torch.arange(HYPOTHESES, device=device)
    first = numbers % MATCHES
    return first, (first + 1 + 7 * numbers % (MATCHES - 1)) % MATCHES


def _fit_affine(points: Tensor, targets: Tensor, transforms: Tensor) -> Tensor:
    """Least squares on the matches that agree with each transform, with a ridge that holds it where they are few."""
    ridge = 0.3 * torch.eye(3, dtype=torch.float32, device=points.device)
    for _ in range(2):
        residuals = targets - points @ transforms.mT
        inliers = points * (residuals.norm(dim=2, keepdim=True) < 0.8 * TOLERANCE)
        transforms = transforms + torch.linalg.solve_ex(inliers.mT @ points + ridge, inliers.mT @ residuals).result.mT
    return transforms
