"""Decides, from a pair of images alone, whether one shows the other's picture. docs/methods.md gives the reasons."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, max_pool2d

from gpucopy import distributed
from gpucopy.copies import starts, thumbnails
from gpucopy.copies.agreement import Comparison, Scale, compare
from gpucopy.copies.alignment import refine
from gpucopy.copies.filters import Band, band_pass, shrink, warp
from gpucopy.copies.images import ImageSet
from gpucopy.copies.pairs import PLACES, Grade, Pairs, highest_of_each
from gpucopy.copies.retrieval import NONE, first_distinct
from gpucopy.embedding.details import LUMINANCE_SIDE
from gpucopy.hardware import tiling
from gpucopy.memory import in_batches

THUMBNAIL = Scale(thumbnails.SIDE, Band(1.0, 2.5), window=2.0, places=16)
DETAIL = Scale(LUMINANCE_SIDE, Band(0.7, 2.0), window=3.0, places=PLACES)

# Thumbnails: the mismatch √(1 − r) of a copy, and of a near-duplicate among real images.
COPY_MISMATCH, NEAR_MISMATCH = 0.15, 0.3
ALONG_EDGE_MISMATCH = 1.3  # times the structured area: the simpler a picture, the better its look-alikes match
FITTING_COSTS = 0.03, 0.12  # added to both mismatches after an affine fit, which also brings look-alikes closer
FITTING_AREA = 0.2  # a picture with less structure is a plain shape, which an affine fit can turn into any other

# Large images, as shares of the frame.
COPIED_AREA = 1 / 7
STRAY_CONFLICT = 0.005
WHOLE_OVERLAP = 2 / 3
WHOLE_AGREEMENT = 10  # times the conflict

# A pair that falls short of these after alignment cannot pass, and is not compared in full.
PROMISING_CORRELATION, PROMISING_FIT = 0.75, 0.06


def verify(queries: ImageSet, real: ImageSet, candidates: Tensor, reserves: Tensor | None = None) -> Pairs:
    """Compare each query with its candidates (queries, c), which are rows of `real` or NONE.

    Returns the pairs that have something in common. `reserves` are further candidates for the queries that match
    in part: what many pictures share is no evidence.
    """
    device = candidates.device
    rows = (candidates != NONE).any(1).nonzero()[:, 0]
    rows = rows[distributed.share(len(rows))]
    widened = candidates if reserves is None else torch.cat([candidates, reserves], dim=1)
    step = tiling(device).matched * (1 if queries.has("luminance") and real.has("luminance") else 8)

    def verify_block(part: slice) -> Pairs:
        block = rows[part]
        return _verify_block(queries, real, block, candidates[block], widened[block])

    found = Pairs.join(list(in_batches(verify_block, len(rows), step)), device)
    return Pairs(*map(distributed.gather, vars(found).values()))


def _verify_block(queries: ImageSet, real: ImageSet, rows: Tensor, candidates: Tensor, widened: Tensor) -> Pairs:
    def listed(table: Tensor, large: bool) -> tuple[Tensor, Tensor]:
        """The query and source rows of a table's pairs of two large images, or of its other pairs."""
        lines, columns = (table != NONE).nonzero(as_tuple=True)
        query_rows, source_rows = rows[lines], table[lines, columns]
        chosen = (queries.are_large(query_rows) & real.are_large(source_rows)) == large
        return query_rows[chosen], source_rows[chosen]

    found = []
    small, large = listed(candidates, large=False), listed(candidates, large=True)
    if len(small[0]):
        found.append(_verify_small(queries, real, *small))
    if len(large[0]):
        pairs = _LargePairs(queries, real, *large, starts_kept=2).graded()
        # What agrees in part may be a watermark or a form. More candidates will tell.
        best = pairs.best_of_each_query()
        in_doubt = best.queries[best.grades == Grade.PARTIAL]
        found.append(pairs[(pairs.grades != Grade.PARTIAL) & ~torch.isin(pairs.queries, in_doubt)])
        if len(in_doubt):
            again = first_distinct(widened, widened.shape[1]).masked_fill(~torch.isin(rows, in_doubt)[:, None], NONE)
            second_look = _LargePairs(queries, real, *listed(again, large=True), starts_kept=6)
            found.append(second_look.graded_without_common_parts())
    return Pairs.join(found, rows.device)


def _verify_small(queries: ImageSet, real: ImageSet, query_rows: Tensor, source_rows: Tensor) -> Pairs:
    """A thumbnail has too few pixels to show a partial copy."""
    distinct_rows, lines = query_rows.unique(return_inverse=True)
    distinct, sources = queries.small_luminance(distinct_rows), real.small_luminance(source_rows)
    scan = starts.SAME_FRAME._replace(side=THUMBNAIL.side, canvas=THUMBNAIL.side)
    shifted = starts.by_correlation(distinct, sources, lines, scan).transforms
    fitted, _ = refine(distinct[lines], sources, shifted, THUMBNAIL.band, steps=4)

    kept = (_correlations(distinct[lines], sources, fitted) > PROMISING_CORRELATION).nonzero()[:, 0]
    if not len(kept):
        return Pairs.join([], kept.device)
    grades, mismatches = _grade_thumbnails(distinct[lines[kept]], sources[kept], shifted[kept], fitted[kept])
    regions = warp(sources[kept], fitted[kept], DETAIL.places)[1].bool()
    pairs = Pairs(query_rows[kept], source_rows[kept], grades, mismatches, fitted[kept], regions)
    return pairs[grades > Grade.UNRELATED]


def _correlations(queries: Tensor, sources: Tensor, transforms: Tensor) -> Tensor:
    """(pairs,): of the aligned thumbnails' band-passed luminance. It costs a tenth of a full comparison."""
    warped, overlap = warp(sources, transforms, THUMBNAIL.side)
    first, second = ((band_pass(each, THUMBNAIL.band) * overlap).flatten(1) for each in (queries, warped))
    return cosine_similarity(first, second)


def _grade_thumbnails(queries: Tensor, sources: Tensor, shifted: Tensor, fitted: Tensor) -> tuple[Tensor, Tensor]:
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


class _LargePairs:
    """The promising ones among pairs of large images, aligned and compared. They stay sorted by query."""

    def __init__(
        self, queries: ImageSet, real: ImageSet, query_rows: Tensor, source_rows: Tensor, starts_kept: int
    ) -> None:
        distinct_rows, lines = query_rows.unique(return_inverse=True)
        distinct, sources = queries.detail("luminance", distinct_rows), real.detail("luminance", source_rows)
        query_aspects, source_aspects = queries.aspect_ratios(distinct_rows), real.aspect_ratios(source_rows)
        halved, halved_sources = shrink(distinct, DETAIL.side // 2), shrink(sources, DETAIL.side // 2)

        proposals = [
            starts.by_correlation(halved, halved_sources, lines, starts.SAME_FRAME),
            starts.by_correlation(halved, halved_sources, lines, starts.ZOOMED, (query_aspects, source_aspects)),
        ]
        if queries.has("patches") and real.has("patches"):
            patches = queries.detail("patches", query_rows), real.detail("patches", source_rows)
            proposals.append(starts.by_patches(*patches, (query_aspects[lines], source_aspects)))
        strongest = [highest_of_each(lines, proposal.strengths, starts_kept) for proposal in proposals]
        tried = torch.cat(strongest)
        transforms = torch.cat([each.transforms[rows] for each, rows in zip(proposals, strongest, strict=True)])

        # From coarse to fine. Each pair goes on with its best start, if that is promising.
        transforms, fit = refine(halved[lines[tried]], halved_sources[tried], transforms, DETAIL.band, steps=3)
        best = highest_of_each(tried, fit, 1)
        best = best[(fit[best] > PROMISING_FIT) | (best == best[0])]  # one stays, so that no batch is empty
        kept = tried[best]
        transforms, _ = refine(halved[lines[kept]], halved_sources[kept], transforms[best], DETAIL.band, steps=2)
        self.transforms, _ = refine(distinct[lines[kept]], sources[kept], transforms, DETAIL.band, steps=2)

        self.query_rows, self.source_rows = query_rows[kept], source_rows[kept]
        self.warped, self.overlap = warp(sources[kept], self.transforms, DETAIL.side)
        self.comparison: Comparison = compare(distinct[lines[kept]], self.warped, self.overlap, DETAIL)
        small = queries.small_luminance(self.query_rows), real.small_luminance(self.source_rows)
        self.thumbnail_grades, self.mismatches = _grade_thumbnails(
            *small, proposals[0].transforms[kept], self.transforms
        )

    def graded(self, agreement: Tensor | None = None) -> Pairs:
        """`agreement` (pairs, places, places) is what remains once the common parts are taken out, if they were."""
        comparison = self.comparison
        conflict = comparison.conflict
        is_clean = conflict <= STRAY_CONFLICT
        total = comparison.agreement
        # A plain picture has little texture to agree on, but its thumbnail can vouch for it.
        is_substantial = (total.mean((1, 2)) >= COPIED_AREA) | (self.thumbnail_grades == Grade.WHOLE)
        if agreement is not None:
            is_clean |= WHOLE_AGREEMENT * conflict <= agreement.mean((1, 2))
        own = total if agreement is None else agreement

        share_of_query = comparison.overlap.mean((1, 2))
        share_of_source = share_of_query * torch.linalg.det(self.transforms).abs()
        is_whole = is_clean & is_substantial & (torch.maximum(share_of_query, share_of_source) >= WHOLE_OVERLAP)
        is_partial = own.mean((1, 2)) >= COPIED_AREA
        grades = torch.where(is_whole, Grade.WHOLE, is_partial * Grade.PARTIAL)
        regions = torch.where(is_whole[:, None, None], comparison.overlap > 0.5, _closed(own > 0.25))
        return Pairs(self.query_rows, self.source_rows, grades, self.mismatches, self.transforms, regions)

    def graded_without_common_parts(self) -> Pairs:
        """A place is common, like a watermark or a form, if two other pictures agree with the query there too."""
        agreement = self.comparison.agreement
        shown = _dilated(agreement > 0).float()

        # Duplicates of the best source are one picture, and must not speak against it.
        leaders = highest_of_each(self.query_rows, agreement.mean((1, 2)), 1)
        lines = torch.searchsorted(self.query_rows[leaders], self.query_rows)
        leader = leaders[lines]
        to_leader = compare(self.warped, self.warped[leader], self.overlap * self.overlap[leader], DETAIL)
        repeats_leader = to_leader.conflict <= STRAY_CONFLICT

        picture = torch.where(repeats_leader, leader, torch.arange(len(leader), device=leader.device))
        is_first = picture == torch.arange(len(picture), device=picture.device)
        is_witness = (lines[:, None] == lines) & (picture[:, None] != picture) & is_first  # (pairs, pairs)
        witnesses = (is_witness.float() @ shown.flatten(1)).view_as(shown)
        return self.graded(agreement * (witnesses < 2))


def _dilated(masks: Tensor) -> Tensor:
    return max_pool2d(masks.float(), kernel_size=3, stride=1, padding=1).bool()


def _closed(masks: Tensor) -> Tensor:
    """Morphological closing, which fills the flat holes of a region."""
    return ~_dilated(~_dilated(masks))
