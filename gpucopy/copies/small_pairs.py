"""Grades pairs of images by their thumbnails, which have too few pixels to show a partial copy."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from gpucopy.copies import starts, thumbnails
from gpucopy.copies.agreement import STRAY_CONFLICT, WHOLE_OVERLAP, Comparison, Scale, compare
from gpucopy.copies.alignment import refine
from gpucopy.copies.filters import Band, band_pass, blur, warp
from gpucopy.copies.images import ImageSet
from gpucopy.copies.pairs import PLACES, Grade, Pairs
from gpucopy.embedding.details import to_luminance

THUMBNAIL = Scale(thumbnails.SIDE, Band(1.0, 2.5), window=2.0, places=16)

# The mismatch √(1 − r) of a copy, and of a near-duplicate among real images.
COPY_MISMATCH, NEAR_MISMATCH = 0.15, 0.3
ALONG_EDGE_MISMATCH = 1.3  # times the structured area: the simpler a picture, the better its look-alikes match
FITTING_COSTS = 0.03, 0.12  # added to both mismatches after an affine fit, which also brings look-alikes closer
FITTING_AREA = 0.2  # a picture with less structure is a plain shape, which an affine fit can turn into any other
# Two discs or gradients match by chance. So unless a picture is rich, the colours and the place must agree too.
RICH_AREA, RICH_FINENESS = 0.35, 0.06
COLOUR_DIFFERENCE, PLAIN_OVERLAP = 0.3, 0.8
GREY_SPREAD = 1.0  # grey levels between the channels, as JPEG leaves
PROMISING_CORRELATION = 0.75  # an aligned pair with less cannot pass, and is not compared in full


def grade_small_pairs(queries: ImageSet, real: ImageSet, query_rows: Tensor, source_rows: Tensor) -> Pairs:
    """Those of the pairs that are copies or near-duplicates."""
    distinct_rows, query_of_pair = query_rows.unique(return_inverse=True)
    distinct, sources = queries.small_luminance(distinct_rows), real.small_luminance(source_rows)
    scan = starts.SAME_FRAME._replace(side=THUMBNAIL.side, canvas=THUMBNAIL.side)
    shifted = starts.by_correlation(distinct, sources, query_of_pair, scan).transforms
    fitted, correlations = _fit(distinct[query_of_pair], sources, shifted)
    if real.has("luminance"):  # a small model is trained on square crops of large photographs, or on padded ones
        aspects = torch.ones_like(distinct[:, 0, 0]), real.aspect_ratios(source_rows)
        zoomed = starts.by_correlation(distinct, sources, query_of_pair, starts.ZOOMED, aspects).transforms
        reframed, their_correlations = _fit(distinct[query_of_pair], sources, zoomed)
        fitted = torch.where((their_correlations > correlations)[:, None, None], reframed, fitted)
        correlations = torch.maximum(correlations, their_correlations)

    kept = (correlations > PROMISING_CORRELATION).nonzero()[:, 0]
    if not len(kept):
        return Pairs.join([], kept.device)
    colours = queries.small_colours(query_rows[kept]), real.small_colours(source_rows[kept])
    grades, mismatches = grade_thumbnails(*colours, shifted[kept], fitted[kept])
    regions = warp(sources[kept], fitted[kept], PLACES)[1].bool()
    pairs = Pairs(query_rows[kept], source_rows[kept], grades, mismatches, fitted[kept], regions)
    return pairs[grades > Grade.UNRELATED]


def _fit(queries: Tensor, sources: Tensor, rough: Tensor) -> tuple[Tensor, Tensor]:
    """The refined transforms, and the correlations (pairs,) under them, which cost a tenth of a full comparison."""
    transforms, _ = refine(queries, sources, rough, THUMBNAIL.band, steps=4)
    warped, overlap = warp(sources, transforms, THUMBNAIL.side)
    first, second = ((band_pass(each, THUMBNAIL.band) * overlap).flatten(1) for each in (queries, warped))
    return transforms, cosine_similarity(first, second)


def grade_thumbnails(queries: Tensor, sources: Tensor, shifted: Tensor, fitted: Tensor) -> tuple[Tensor, Tensor]:
    """Of thumbnails in colour, the grades and mismatches (pairs,): the better of before and after the affine fit."""
    grades, mismatches = [], []
    is_upright = fitted[:, 1, 1] > fitted[:, 1, 0].abs()
    fitting_area = torch.where(is_upright, FITTING_AREA, RICH_AREA)  # turned and fitted, one silhouette makes another
    for transforms, costs, least_area in (shifted, (0, 0), 0), (fitted, FITTING_COSTS, fitting_area):
        comparison = compare(to_luminance(queries), *warp(to_luminance(sources), transforms, THUMBNAIL.side), THUMBNAIL)
        charges = queries.new_tensor(costs)
        is_eligible = (comparison.overlap.mean((1, 2)) >= WHOLE_OVERLAP) & (comparison.structured_area > least_area)
        is_rich = (comparison.structured_area > RICH_AREA) & (comparison.fineness > RICH_FINENESS)
        is_in_place = comparison.overlap.mean((1, 2)) >= PLAIN_OVERLAP
        is_eligible &= is_rich | (is_in_place & _have_like_colours(queries, sources, transforms))
        is_near = is_eligible & _is_within(comparison, NEAR_MISMATCH, charges / 2)
        is_copy = is_eligible & _is_within(comparison, COPY_MISMATCH, charges) & (comparison.conflict <= STRAY_CONFLICT)
        grades.append(torch.where(is_copy, Grade.WHOLE, is_near * Grade.NEAR_DUPLICATE))
        mismatches.append(comparison.mismatch[:, 0])
    return torch.maximum(*grades), torch.minimum(*mismatches)


def _have_like_colours(queries: Tensor, sources: Tensor, transforms: Tensor) -> Tensor:
    """Whether the aligned images' colours, about their means, differ by little beside their contrast.

    A grey query has no colours to differ in, so it is compared with its source in grey.
    """
    is_grey = queries.std(1).mean((1, 2)) <= GREY_SPREAD
    sources = torch.where(is_grey[:, None, None, None], to_luminance(sources)[:, None], sources)
    warped, overlap = warp(sources.flatten(0, 1), transforms.repeat_interleave(3, dim=0), THUMBNAIL.side)
    overlap = overlap.view_as(queries)
    centred = []
    for images in queries, warped.view_as(queries):
        means = (images * overlap).sum((2, 3), keepdim=True) / overlap.sum((2, 3), keepdim=True).clamp(min=1)
        centred.append((blur(images, sigma=1.0) - means).mul_(overlap).flatten(1))
    return (centred[0] - centred[1]).norm(dim=1) <= COLOUR_DIFFERENCE * centred[1].norm(dim=1)


def _is_within(comparison: Comparison, limit: float, charges: Tensor) -> Tensor:
    mismatch, along_edge = (comparison.mismatch + charges).unbind(1)
    return (mismatch <= limit) & (along_edge <= ALONG_EDGE_MISMATCH * comparison.structured_area)
