"""Finds pairs that are equal in colour, pixel for pixel but for faint noise.

Stripes, gradients and other plain pictures give the other tests nothing to go by, yet an exact copy of one is a copy.
"""

import dataclasses

import torch
from torch import Tensor

from gpucopy.copies.filters import blur
from gpucopy.copies.images import BLANK_RANGE, ImageSet, smooth_range
from gpucopy.copies.pairs import Grade, Pairs

# The largest differences after a blur, in grey levels. A large image's detail must all but match, as a form's entries
# can be faint.
THUMBNAIL_DIFFERENCE, DETAIL_DIFFERENCE = 10.0, 4.0
CONTRAST = 8  # times the difference, so that two nearly blank frames do not pass


def identical_pairs(queries: ImageSet, real: ImageSet, query_rows: Tensor, source_rows: Tensor) -> Pairs:
    ours, theirs = queries.small_colours(query_rows), real.small_colours(source_rows)
    differences = _largest_difference(ours, theirs, sigma=1.5)
    close = (differences <= THUMBNAIL_DIFFERENCE).nonzero()[:, 0]
    query_rows, source_rows, differences = query_rows[close], source_rows[close], differences[close]
    if not len(close):
        return Pairs.join([], close.device)

    contrasts = smooth_range(ours[close])
    is_identical = (contrasts > BLANK_RANGE) & (CONTRAST * differences <= contrasts)
    large = (queries.are_large(query_rows) & real.are_large(source_rows)).nonzero()[:, 0]
    if len(large):
        details = queries.detail("luminance", query_rows[large]), real.detail("luminance", source_rows[large])
        is_identical[large] &= _largest_difference(*details, sigma=1.0) <= DETAIL_DIFFERENCE

    pairs = Pairs.unaligned(query_rows, source_rows, differences / contrasts.clamp(min=1), Grade.WHOLE)[is_identical]
    return dataclasses.replace(pairs, regions=torch.ones_like(pairs.regions))


def _largest_difference(first: Tensor, second: Tensor, sigma: float) -> Tensor:
    return blur(first - second, sigma).abs().flatten(1).amax(1)
