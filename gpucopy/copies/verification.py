"""Decides, from a pair of images alone, whether one shows the other's picture. docs/methods.md gives the reasons."""

import torch
from torch import Tensor

from gpucopy.copies.finder import NONE, first_distinct
from gpucopy.copies.identical import identical_pairs
from gpucopy.copies.images import ImageSet
from gpucopy.copies.large_pairs import grade_large_pairs
from gpucopy.copies.pairs import Grade, Pairs
from gpucopy.copies.small_pairs import grade_small_pairs
from gpucopy.hardware import tiling
from gpucopy.memory import in_batches


def verify(queries: ImageSet, real: ImageSet, candidates: Tensor, reserves: Tensor | None = None) -> Pairs:
    """Compare each query with its candidates (queries, c), which are rows of `real` or NONE.

    Returns the pairs that have something in common. `reserves` are further candidates for the queries that match
    in part: what many pictures share is no evidence. The ranks that hold `real` share the work.
    """
    device = candidates.device
    rows = (candidates != NONE).any(1).nonzero()[:, 0]
    are_large = queries.has("luminance") and real.has("luminance")
    widened = torch.cat([candidates, reserves], dim=1) if are_large and reserves is not None else candidates
    most_fetched = 512  # queries; with large images, their candidates' pictures take about 400 MB
    step = min(tiling(device).matched, most_fetched) * (1 if are_large else 8)

    def verify_fetched(block: Tensor) -> Pairs:
        """The pictures are fetched first, so that running out of memory repeats no collective."""
        wanted = widened[block]
        source_rows = wanted[wanted != NONE].unique()
        ours, theirs = queries.fetch_pictures(block), real.fetch_pictures(source_rows)
        # From here on, rows count within what was fetched.
        lines = torch.arange(len(block), device=device)
        sources = torch.searchsorted(source_rows, wanted).masked_fill(wanted == NONE, NONE)

        def verify_part(part: slice) -> Pairs:
            return _verify_block(
                ours, theirs, lines[part], sources[part, : candidates.shape[1]], sources[part], len(real)
            )

        pairs = Pairs.join(list(in_batches(verify_part, len(block), step)), device)
        return Pairs(**vars(pairs) | {"queries": block[pairs.queries], "sources": source_rows[pairs.sources]})

    found = Pairs.join([verify_fetched(rows[block]) for block in real.ranks.share_blocks(len(rows), step)], device)
    return Pairs(*map(real.ranks.gather, vars(found).values()))


def _verify_block(
    queries: ImageSet, real: ImageSet, rows: Tensor, candidates: Tensor, widened: Tensor, real_count: int
) -> Pairs:
    """`real` holds only the images that are needed, of `real_count` in all."""

    def listed(table: Tensor, large: bool) -> tuple[Tensor, Tensor]:
        """The query and source rows of a table's pairs of two large images, or of its other pairs."""
        lines, columns = (table != NONE).nonzero(as_tuple=True)
        query_rows, source_rows = rows[lines], table[lines, columns]
        chosen = (queries.are_large(query_rows) & real.are_large(source_rows)) == large
        return query_rows[chosen], source_rows[chosen]

    small, large = listed(candidates, large=False), listed(candidates, large=True)
    identical = identical_pairs(queries, real, *map(torch.cat, zip(small, large, strict=True)))
    found = [identical]
    if len(small[0]):
        found.append(grade_small_pairs(queries, real, *small))
    if len(large[0]):
        pairs = grade_large_pairs(queries, real, *large)
        # What agrees in part may be a watermark or a form. More candidates will tell.
        best = pairs.best_of_each_query()
        in_doubt = best[(best.grades == Grade.PARTIAL) & ~torch.isin(best.queries, identical.queries)]
        found.append(pairs[(pairs.grades != Grade.PARTIAL) & ~torch.isin(pairs.queries, in_doubt.queries)])
        if len(in_doubt):
            lines = torch.searchsorted(rows, in_doubt.queries)
            doubted_first = torch.cat([in_doubt.sources[:, None], widened[lines]], dim=1)
            again = torch.full_like(widened, NONE)
            again[lines] = first_distinct(doubted_first, widened.shape[1])
            found.append(grade_large_pairs(queries, real, *listed(again, large=True), discount_among=real_count))
    return Pairs.join(found, rows.device)
