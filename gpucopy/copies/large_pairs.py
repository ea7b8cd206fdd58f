"""Grades pairs of large images by the area in which they agree."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from gpucopy.copies import starts
from gpucopy.copies.agreement import STRAY_CONFLICT, WHOLE_OVERLAP, Comparison, Scale, compare
from gpucopy.copies.alignment import refine
from gpucopy.copies.filters import Band, shrink, warp
from gpucopy.copies.images import ImageSet
from gpucopy.copies.pairs import PLACES, Grade, Pairs, highest_of_each
from gpucopy.copies.small_pairs import grade_thumbnails
from gpucopy.embedding.details import LUMINANCE_SIDE

DETAIL = Scale(LUMINANCE_SIDE, Band(0.7, 2.0), window=3.0, places=PLACES)

COPIED_AREA = 1 / 7  # of the frame; the closest look-alikes that were measured agree in about an eighth
WHOLE_AGREEMENT = 10  # times the conflict
WITNESSES = 2  # other pictures that must show a place for it to be common
PROMISING_FIT = 0.06  # a roughly aligned pair with less cannot pass, and is not compared in full
STARTS, STARTS_WITH_WITNESSES = 2, 6  # of each kind, that are refined for each query


@dataclass(frozen=True)
class _Aligned:
    """Pairs that are sorted by query, each with its source warped into the query's frame."""

    query_rows: Tensor
    source_rows: Tensor
    transforms: Tensor  # (pairs, 3, 3)
    warped: Tensor  # (pairs, 96, 96)
    overlap: Tensor  # (pairs, 96, 96)
    comparison: Comparison
    thumbnail_grades: Tensor
    mismatches: Tensor


def grade_large_pairs(
    queries: ImageSet, real: ImageSet, query_rows: Tensor, source_rows: Tensor, discount_common: bool
) -> Pairs:
    """Those of the pairs that could be aligned, with their grades. The pairs must be sorted by query.

    With `discount_common`, what several of a query's sources share, like a watermark or a form, is no evidence.
    """
    aligned = _align(queries, real, query_rows, source_rows, STARTS_WITH_WITNESSES if discount_common else STARTS)
    if aligned is None:
        return Pairs.join([], query_rows.device)
    comparison = aligned.comparison
    agreement, conflict = comparison.agreement, comparison.conflict
    own_agreement = agreement * ~_common_places(aligned) if discount_common else agreement
    own_area = own_agreement.mean((1, 2))

    is_clean = conflict <= STRAY_CONFLICT
    if discount_common:  # before that, two pages on one form would pass
        is_clean |= WHOLE_AGREEMENT * conflict <= own_area
    # A plain picture has little texture to agree on, but its thumbnail can vouch for it.
    is_substantial = (agreement.mean((1, 2)) >= COPIED_AREA) | (aligned.thumbnail_grades == Grade.WHOLE)
    share_of_query = comparison.overlap.mean((1, 2))
    share_of_source = share_of_query * torch.linalg.det(aligned.transforms).abs()
    is_whole = is_clean & is_substantial & (torch.maximum(share_of_query, share_of_source) >= WHOLE_OVERLAP)

    grades = torch.where(is_whole, Grade.WHOLE, (own_area >= COPIED_AREA) * Grade.PARTIAL)
    regions = torch.where(is_whole[:, None, None], comparison.overlap > 0.5, _closed(own_agreement > 0.25))
    return Pairs(aligned.query_rows, aligned.source_rows, grades, aligned.mismatches, aligned.transforms, regions)


def _align(
    queries: ImageSet, real: ImageSet, query_rows: Tensor, source_rows: Tensor, starts_kept: int
) -> _Aligned | None:
    """Refines each query's strongest starts at half size, and the promising ones at full size, if any are."""
    distinct_rows, query_of_pair = query_rows.unique(return_inverse=True)
    query_images, source_images = queries.detail("luminance", distinct_rows), real.detail("luminance", source_rows)
    query_aspects, source_aspects = queries.aspect_ratios(distinct_rows), real.aspect_ratios(source_rows)
    half_queries, half_sources = shrink(query_images, DETAIL.side // 2), shrink(source_images, DETAIL.side // 2)

    same_frame = starts.by_correlation(half_queries, half_sources, query_of_pair, starts.SAME_FRAME)
    aspects = query_aspects, source_aspects
    proposals = [same_frame, starts.by_correlation(half_queries, half_sources, query_of_pair, starts.ZOOMED, aspects)]
    if queries.has("patches") and real.has("patches"):
        patches = queries.detail("patches", query_rows), real.detail("patches", source_rows)
        proposals.append(starts.by_patches(*patches, (query_aspects[query_of_pair], source_aspects)))
    strongest = [highest_of_each(query_of_pair, proposal.strengths, starts_kept) for proposal in proposals]
    tried = torch.cat(strongest)  # pairs; one can stand here with a start of each kind
    transforms = torch.cat([each.transforms[pairs] for each, pairs in zip(proposals, strongest, strict=True)])

    transforms, fit = refine(half_queries[query_of_pair[tried]], half_sources[tried], transforms, DETAIL.band, steps=3)
    best = highest_of_each(tried, fit, 1)
    best = best[fit[best] > PROMISING_FIT]
    if not len(best):
        return None
    kept = tried[best]
    transforms, _ = refine(
        half_queries[query_of_pair[kept]], half_sources[kept], transforms[best], DETAIL.band, steps=2
    )
    query_images, source_images = query_images[query_of_pair[kept]], source_images[kept]
    transforms, _ = refine(query_images, source_images, transforms, DETAIL.band, steps=2)

    query_rows, source_rows = query_rows[kept], source_rows[kept]
    warped, overlap = warp(source_images, transforms, DETAIL.side)
    comparison = compare(query_images, warped, overlap, DETAIL)
    thumbnails = queries.small_luminance(query_rows), real.small_luminance(source_rows)
    by_thumbnails = grade_thumbnails(*thumbnails, same_frame.transforms[kept], transforms)
    return _Aligned(query_rows, source_rows, transforms, warped, overlap, comparison, *by_thumbnails)


def _common_places(aligned: _Aligned) -> Tensor:
    """bool (pairs, places, places): where other pictures than the pair's source agree with the query too."""
    agreement = aligned.comparison.agreement
    pairs = torch.arange(len(agreement), device=agreement.device)

    # Duplicates of a query's best source are one picture, and must not speak against it.
    leaders = highest_of_each(aligned.query_rows, agreement.mean((1, 2)), 1)
    leader = leaders[torch.searchsorted(aligned.query_rows[leaders], aligned.query_rows)]
    to_leader = compare(aligned.warped, aligned.warped[leader], aligned.overlap * aligned.overlap[leader], DETAIL)
    picture = torch.where(to_leader.conflict <= STRAY_CONFLICT, leader, pairs)

    same_query = aligned.query_rows[:, None] == aligned.query_rows
    is_witness = same_query & (picture[:, None] != picture) & (picture == pairs)  # (pairs, pairs)
    shown = _dilated(agreement > 0).float()
    return (is_witness.float() @ shown.flatten(1)).view_as(shown) >= WITNESSES


def _dilated(masks: Tensor) -> Tensor:
    return max_pool2d(masks.float(), kernel_size=3, stride=1, padding=1).bool()


def _closed(masks: Tensor) -> Tensor:
    """Morphological closing, which fills the flat holes of a region."""
    return ~_dilated(~_dilated(masks))
