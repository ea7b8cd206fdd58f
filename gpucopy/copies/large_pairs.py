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
STRUCTURED_AREA = 0.1  # that agrees and is more than a smooth outline; two discs or polygons reach 0.09
WHOLE_AGREEMENT = 10  # times the conflict
WITNESSES = 2  # other pictures that must show a place for it to be common
WITNESS_AREA = 0.05  # unrelated pictures agree in a few places by chance, and many of them would cover the frame
FORM_WITNESSES = 6  # the same, if over half of the frame agrees; but no more than a tenth of the real images

REFINED_STARTS = 8  # of each kind, for each query; a small part scores little above chance until it is refined
# A roughly aligned pair that fits less is not compared in full. A witness need not pass as a source itself.
SOURCE_FIT, WITNESS_FIT = 0.06, 0.035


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
    queries: ImageSet, real: ImageSet, query_rows: Tensor, source_rows: Tensor, discount_among: int | None = None
) -> Pairs:
    """Those of the pairs that could be aligned, with their grades. The pairs must be sorted by query.

    What several of a query's sources share, like a watermark or a form, is no evidence. It is taken out if
    `discount_among` gives the number of real images. Until then, "partial" only means that a pair is in doubt.
    When it is given, each query's first pair must be the one in doubt.
    """
    aligned = _align(queries, real, query_rows, source_rows, seeks_witnesses=discount_among is not None)
    if aligned is None:
        return Pairs.join([], query_rows.device)
    comparison = aligned.comparison
    agreement, conflict = comparison.agreement, comparison.conflict
    is_clean = conflict <= STRAY_CONFLICT
    # A plain or blurred picture has little detail to agree on, but its thumbnail can vouch for it.
    thumbnails_agree = aligned.thumbnail_grades == Grade.WHOLE
    is_substantial = _is_enough(agreement, comparison) | thumbnails_agree

    if discount_among is None:
        own_agreement, is_partial = agreement, is_substantial
    else:
        witnesses = _witnesses(aligned)
        own_agreement = agreement * ~_common_places(agreement, witnesses, discount_among)
        is_partial = _is_enough(own_agreement, comparison)
        look_alikes = witnesses @ (aligned.thumbnail_grades > Grade.UNRELATED).float()
        is_clean |= WHOLE_AGREEMENT * conflict <= own_agreement.mean((1, 2))
        is_clean |= thumbnails_agree & (look_alikes < WITNESSES)

    share_of_query = comparison.overlap.mean((1, 2))
    share_of_source = share_of_query * torch.linalg.det(aligned.transforms).abs()
    is_whole = is_clean & is_substantial & (torch.maximum(share_of_query, share_of_source) >= WHOLE_OVERLAP)
    grades = torch.where(is_whole, Grade.WHOLE, is_partial * Grade.PARTIAL)
    regions = torch.where(is_whole[:, None, None], comparison.overlap > 0.5, _closed(own_agreement > 0.25))
    return Pairs(aligned.query_rows, aligned.source_rows, grades, aligned.mismatches, aligned.transforms, regions)


def _is_enough(agreement: Tensor, comparison: Comparison) -> Tensor:
    structured = agreement * comparison.is_structured
    return (agreement.mean((1, 2)) >= COPIED_AREA) & (structured.mean((1, 2)) >= STRUCTURED_AREA)


def _align(
    queries: ImageSet, real: ImageSet, query_rows: Tensor, source_rows: Tensor, seeks_witnesses: bool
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
    if seeks_witnesses:  # a small mark hardly shows in a scan, but it is usually stamped in one place
        identities = torch.eye(3, dtype=torch.float32, device=query_rows.device).expand(len(query_rows), 3, 3)
        _, fit = refine(half_queries[query_of_pair], half_sources, identities, DETAIL.band, steps=1)
        proposals.append(starts.Starts(identities, fit))
    is_first = torch.searchsorted(query_rows, query_rows) == torch.arange(len(query_rows), device=query_rows.device)
    is_in_doubt = is_first & seeks_witnesses  # it must not be crowded out by the witnesses
    strengths = [proposal.strengths.masked_fill(is_in_doubt, torch.inf) for proposal in proposals]
    strongest = [highest_of_each(query_of_pair, each, REFINED_STARTS) for each in strengths]
    tried = torch.cat(strongest)  # pairs; one can stand here with a start of each kind
    transforms = torch.cat([each.transforms[pairs] for each, pairs in zip(proposals, strongest, strict=True)])

    transforms, fit = refine(half_queries[query_of_pair[tried]], half_sources[tried], transforms, DETAIL.band, steps=3)
    best = highest_of_each(tried, fit, 1)
    best = best[fit[best] > (WITNESS_FIT if seeks_witnesses else SOURCE_FIT)]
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
    thumbnails = queries.small_colours(query_rows), real.small_colours(source_rows)
    by_thumbnails = grade_thumbnails(*thumbnails, same_frame.transforms[kept], transforms)
    return _Aligned(query_rows, source_rows, transforms, warped, overlap, comparison, *by_thumbnails)


def _witnesses(aligned: _Aligned) -> Tensor:
    """(pairs, pairs): at [i, j], 1 if pair j has pair i's query and another picture, and is that picture's first."""
    areas = aligned.comparison.agreement.mean((1, 2))
    pairs = torch.arange(len(areas), device=areas.device)

    # Duplicates of a query's best source are one picture, and must not speak against it.
    best_pairs = highest_of_each(aligned.query_rows, areas, 1)
    best = best_pairs[torch.searchsorted(aligned.query_rows[best_pairs], aligned.query_rows)]
    to_best = compare(aligned.warped, aligned.warped[best], aligned.overlap * aligned.overlap[best], DETAIL)
    picture = torch.where(to_best.conflict <= STRAY_CONFLICT, best, pairs)

    same_query = aligned.query_rows[:, None] == aligned.query_rows
    return (same_query & (picture[:, None] != picture) & (picture == pairs)).float()


def _common_places(agreement: Tensor, witnesses: Tensor, real_count: int) -> Tensor:
    """bool (pairs, places, places): where enough other pictures agree with the query too."""
    areas = agreement.mean((1, 2))
    showing = (witnesses * (areas >= WITNESS_AREA)) @ _dilated(agreement > 0).flatten(1).float()
    # A few images that share most of their frame are versions of one picture, as under several captions.
    for_a_form = min(max(real_count // 10, WITNESSES), FORM_WITNESSES)
    needed = torch.where(areas > 0.5, for_a_form, WITNESSES)
    return (showing >= needed[:, None]).view_as(agreement)


def _dilated(masks: Tensor) -> Tensor:
    return max_pool2d(masks.float(), kernel_size=3, stride=1, padding=1).bool()


def _closed(masks: Tensor) -> Tensor:
    """Morphological closing, which fills the flat holes of a region."""
    return ~_dilated(~_dilated(masks))
