"""Signs that an evaluation was set up wrongly. A problem makes its result meaningless; a note only qualifies it."""

import itertools

import torch
from scipy import stats
from torch import Tensor

from gpucopy.copies.detector import CopyRateResult
from gpucopy.embedding.embedded import Embedded
from gpucopy.evaluation.real_side import RealSide
from gpucopy.randomness import seeded_sample
from gpucopy.report.findings import Evidence
from gpucopy.report.summary import counted, percent
from gpucopy.stats.calibration import FALSE_ALARMS

MOST_CELLS = 16  # along a grid's side
SEAM_CONTRAST = 1.6  # how much stronger than elsewhere the edges are where a grid's cells meet
FLAT_CELL = 0.25  # the edge strength of rounding alone
GRID_PADDING = 2  # make_grid's default
GRID_PROBES = 256  # images of a set that are looked at


def find_problems(found: CopyRateResult, samples: Embedded, real: RealSide, evidence: Evidence) -> list[str]:
    problems = []
    if _copies_heldout(found, samples, real):
        problems.append(
            "Held-out images, which the model should never have seen, are copied by "
            f"{counted(found.heldout_copies, 'sample')}. Are train and heldout swapped?"
        )
    if 2 * found.blank > len(samples):
        problems.append(
            f"{percent(found.blank / len(samples))} of the samples are blank. Did a safety checker replace them, "
            "or is value_range wrong?"
        )
    if _are_shaped_like_grids(samples, real.train) or (_are_grids(samples) and not _are_grids(real.train)):
        problems.append("The samples look like grids of several images. Save each sample as an image of its own.")
    if evidence == "features" and found.detection_limit >= 1 and not found.copies:
        problems.append("With features alone, sets this small can show only exact copies. Give the images themselves.")
    return problems


def find_notes(found: CopyRateResult, samples: Embedded, real: RealSide, evidence: Evidence) -> list[str]:
    notes = []
    if found.heldout_copies and not _copies_heldout(found, samples, real):
        notes.append(f"Samples that copy a held-out image, and are not counted as copies: {found.heldout_copies:,}.")
    if real.heldout_leaks_badly:
        notes.append(
            "Many held-out images are also training images. That hides no copies, but the verdict does not use C_T."
        )
    elif real.heldout_is_shifted:
        notes.append(
            "The held-out images differ from the training images in kind or in processing. Weak matches were judged "
            "against the training images alone, and the verdict does not use C_T."
        )
    if evidence in ("features", "thumbnails") and samples.size and real.train.size not in (None, samples.size):
        ours, theirs = (f"{size[1]} × {size[0]}" for size in (samples.size, real.train.size) if size)
        notes.append(
            f"The first sample is {ours} and the first training image {theirs}. Whole frames are compared, so "
            "padding or a crop in training can hide copies: see the resize and crop options."
        )
    return notes


def _copies_heldout(found: CopyRateResult, samples: Embedded, real: RealSide) -> bool:
    """Whether samples match held-out images more often than training images do, by a binomial test."""
    if not found.heldout_copies:
        return False
    chance = min(0.5, (len(real.leaks or ()) + 1) / (len(real.train) + 1))
    return stats.binom.sf(found.heldout_copies - 1, len(samples), chance) < FALSE_ALARMS


def _are_grids(images: Embedded) -> bool:
    """Whether most images are cut by evenly spaced seams, as those of torchvision's make_grid are."""
    if "luminance" not in images.tensors():
        return False
    large = images.table("luminance")
    if 2 * len(large) <= len(images):
        return False
    luminance = large.take(seeded_sample(len(large), GRID_PROBES, seed=0)).cpu().float()
    across, down = (_seam_contrasts(each) for each in (luminance, luminance.mT))
    # One seam alone may be a horizon. A grid has seams both ways, and a strip has several.
    is_grid = (across.amax(1) > SEAM_CONTRAST) & (down.amax(1) > SEAM_CONTRAST)
    is_strip = torch.maximum(across[:, 1:].amax(1), down[:, 1:].amax(1)) > SEAM_CONTRAST
    return 2 * int((is_grid | is_strip).sum()) > len(luminance)


def _seam_contrasts(luminance: Tensor) -> Tensor:
    """(n, 15): for 2 to 16 columns of cells, the edges at the weaker seams over those inside the busier cells."""
    steps = luminance.diff(dim=2).abs().sqrt().mean(1)  # the root favours long edges over strong ones
    strengths = torch.max_pool1d(steps[:, None], kernel_size=3, stride=1, padding=1)[:, 0]
    side = luminance.shape[2]
    contrasts = []
    for cells in range(2, MOST_CELLS + 1):
        borders = [round(side * number / cells) for number in range(cells + 1)]
        seams = strengths[:, [border - 1 for border in borders[1:-1]]]
        cell_steps = (steps[:, start + 1 : stop - 2] for start, stop in itertools.pairwise(borders))
        insides = torch.stack([each.quantile(0.75, dim=1) for each in cell_steps], dim=1)
        contrast = seams.quantile(0.1, dim=1) / (insides.quantile(0.75, dim=1) + FLAT_CELL)
        contrasts.append(contrast * (insides.amin(1) > FLAT_CELL))  # an even bar is a margin, not an image
    return torch.stack(contrasts, dim=1)


def _are_shaped_like_grids(samples: Embedded, train: Embedded) -> bool:
    """Whether most samples are far longer than any training image, or have a size that make_grid would give."""
    if "sizes" not in samples.tensors() or "sizes" not in train.tensors():
        return False
    ours, theirs = (images.table("sizes").whole().cpu() for images in (samples, train))
    our_elongations, their_elongations = (sizes.amax(1) / sizes.amin(1) for sizes in (ours, theirs))
    is_strip = our_elongations >= 1.9 * their_elongations.max()
    cell = theirs.median(0).values + GRID_PADDING
    is_padded_grid = ((ours - GRID_PADDING) % cell == 0).all(1) & (ours >= 2 * cell).any(1)
    return 2 * int((is_strip | is_padded_grid).sum()) > len(ours)
