"""One word for what the statistics show together. Only the copy rate can say "copying"."""

from torch import Tensor

from gpucopy.report.findings import Verdict
from gpucopy.stats.calibration import FALSE_ALARMS
from gpucopy.stats.ct import MIN_SAMPLES, CTResult

# With many samples any difference is significant, so it must also be sizeable. These are departures from 0.5 of the
# chance that a sample is farther from the training set than a real image. The first is Vargha and Delaney's "medium".
REAL_EFFECT, OVERWHELMING_EFFECT = 0.14, 0.4
COLLAPSED = 0.25  # the samples' variety of nearest training images, relative to real images'
MISPLACED = 0.2  # the share of samples that lie in over-represented cells beyond their due
OVER_REPRESENTED = 4  # standard errors


def reach_verdict(has_copies: bool, ct: CTResult | None, modified: CTResult | None, variety: float) -> Verdict:
    """`ct` and `modified` are None where they are missing or cannot be trusted."""
    if has_copies:
        return "copying"
    if ct and ct.probability > 0.5 + OVERWHELMING_EFFECT:
        return "underfitting"
    if variety < COLLAPSED:
        return "low diversity"
    if _direction(ct) < 0:
        # Typical samples lie near the training set too, but only overfitting also brings it near them.
        return "overfitting" if _direction(modified) < 0 else "low diversity"
    if ct and _misplaced_share(ct) > MISPLACED:
        return "low diversity"
    return "underfitting" if _direction(ct) > 0 else "nothing found"


def _direction(result: CTResult | None) -> int:
    """−1 if the samples are clearly closer to the training set than real images, 1 if clearly farther, or else 0."""
    if result is None or not result.pvalue < FALSE_ALARMS:
        return 0
    sign = 1 if result.statistic > 0 else -1
    return sign if sign * (result.probability - 0.5) >= REAL_EFFECT else 0


def _misplaced_share(ct: CTResult) -> float:
    generated, heldout = sum(cell.generated for cell in ct.cells), sum(cell.heldout for cell in ct.cells)
    too_full = [cell for cell in ct.cells if cell.z_representation > OVER_REPRESENTED]
    return sum(cell.generated / generated - cell.heldout / heldout for cell in too_full)


def relative_variety(sources: Tensor, real_sources: Tensor) -> float:
    """How many different training images the samples lie nearest to, relative to as many real images."""
    count = min(len(sources), len(real_sources))
    if count < MIN_SAMPLES:
        return 1.0
    ours, theirs = (len(each[:: len(each) // count][:count].unique()) for each in (sources, real_sources))
    return ours / theirs
