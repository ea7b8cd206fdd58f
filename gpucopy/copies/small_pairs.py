"""Grades pairs of images by their thumbnails, which have too few pixels to show a partial copy."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from gpucopy.copies import starts, thumbnails
from gpucopy.copies.agreement import STRAY_CONFLICT, WHOLE_OVERLAP, Comparison, Scale, compare
from gpucopy.copies.alignment import refine
from gpucopy.copies.filters import Band, band_pass, warp
from gpucopy.copies.images import ImageSet
from gpucopy.copies.pairs import PLACES, Grade, Pairs

THUMBNAIL = Scale(thumbnails.SIDE, Band(1.0, 2.5), window=2.0, places=16)

# The mismatch √(1 − r) of a copy, and of a near-duplicate among real images.
COPY_MISMATCH, NEAR_MISMATCH = 0.15, 0.3
ALONG_EDGE_MISMATCH = 1.3  # times the structured area: the simpler a picture, the better its look-alikes match
FITTING_COSTS = 0.03, 0.12  # added to both mismatches after an affine fit, which also brings look-alikes closer
FITTING_AREA = 0.2  # a picture with less structure is a plain shape, which an affine fit can turn into any other
PROMISING_CORRELATION = 0.75  # an aligned pair with less cannot pass, and is not compared in full


def grade_small_pairs(queries: ImageSet, real: ImageSet, query_rows: Tensor, source_rows: Tensor) -> Pairs:
    """Those of the pairs that are copies or near-duplicates."""
    distinct_rows, lines = query_rows.unique(return_inverse=True)
    distinct, sources = queries.small_luminance(distinct_rows), real.small_luminance(source_rows)
    scan = starts.SAME_FRAME._replace(side=THUMBNAIL.side, canvas=THUMBNAIL.side)
    shifted = starts.by_correlation(distinct, sources, lines, scan).transforms
    fitted, _ = refine(distinct[lines], sources, shifted, THUMBNAIL.band, steps=4)

    kept = (_correlations(distinct[lines], sources, fitted) > PROMISING_CORRELATION).nonzero()[:, 0]
    if not len(kept):
        return Pairs.join([], kept.device)
    grades, mismatches = grade_thumbnails(distinct[lines[kept]], sources[kept], shifted[kept], fitted[kept])
    regions = warp(sources[kept], fitted[kept], PLACES)[1].bool()
    pairs = Pairs(query_rows[kept], source_rows[kept], grades, mismatches, fitted[kept], regions)
    return pairs[grades > Grade.UNRELATED]


def _correlations(queries: Tensor, sources: Tensor, transforms: Tensor) -> Tensor:
    """(pairs,): of the aligned thumbnails' band-passed luminance. It costs a tenth of a full comparison."""
    warped, overlap = warp(sources, transforms, THUMBNAIL.side)
    first, second = ((band_pass(each, THUMBNAIL.band) * overlap).flatten(1) for each in (queries, warped))
    return cosine_similarity(first, second)


def grade_thumbnails(queries: Tensor, sources: Tensor, shifted: Tensor, fitted: Tensor) -> tuple[Tensor, Tensor]:
    """The grades and mismatches (pairs,), each the better of those before and after the affine fit."""
    grades, mismatches = [], []
    for transforms, costs, least_area in (shifted, (0, 0), 0), (fitted, FITTING_COSTS, FITTING_AREA):
        comparison = compare(queries, *warp(sources, transforms, THUMBNAIL.side), THUMBNAIL)
        charges = queries.new_tensor(costs)
        is_eligible = (comparison.overlap.mean((1, 2)) >= WHOLE_OVERLAP) & (comparison.structured_area > least_area)
        is_near = is_eligible & _is_within(comparison, NEAR_MISMATCH, charges / 2)
        is_copy = is_eligible & _is_within(comparison, COPY_MISMATCH, charges) & (comparison.conflict <= STRAY_CONFLICT)
        grades.append(torch.where(is_copy, Grade.WHOLE, is_near * Grade.NEAR_DUPLICATE))
        mismatches.append(comparison.mismatch[:, 0])
    return torch.maximum(*grades), torch.minimum(*mismatches)


def _is_within(comparison: Comparison, limit: float, charges: Tensor) -> Tensor:
    mismatch, along_edge = (comparison.mismatch + charges).unbind(1)
    return (mismatch <= limit) & (along_edge <= ALONG_EDGE_MISMATCH * comparison.structured_area)
