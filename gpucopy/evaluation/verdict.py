"""One word for what the statistics show together. Only the copy rate can say "copying"."""

from gpucopy.report.result import Verdict
from gpucopy.stats.copies import CopyRateResult
from gpucopy.stats.ct import CTResult

SIGNIFICANCE = 0.001
FAR = 0.9  # Pr[a sample is farther from the training set than a real image]
COLLAPSED = 0.25  # the samples' variety of nearest training images, relative to real images'
LOPSIDED = 0.2  # the share of samples that lie in the wrong cell


def reach_verdict(copies: CopyRateResult, ct: CTResult | None, modified: CTResult | None, variety: float) -> Verdict:
    if copies.rate > 0:
        return "copying"
    if ct and ct.probability > FAR:
        return "underfitting"
    if variety < COLLAPSED:
        return "low diversity"
    if _sign(ct) < 0:
        # Typical samples lie near the training set too, but only overfitting also brings it near them.
        return "overfitting" if _sign(modified) < 0 else "low diversity"
    if ct and _lopsided(ct):
        return "low diversity"
    return "underfitting" if _sign(ct) > 0 else "nothing found"


def _sign(result: CTResult | None) -> float:
    return result.statistic if result and result.pvalue < SIGNIFICANCE else 0.0


def _lopsided(ct: CTResult) -> bool:
    generated, heldout = len(ct.generated.cells), len(ct.heldout.cells)
    crowded = [cell for cell in ct.cells if cell.z_representation > 4]
    return sum(cell.generated / generated - cell.heldout / heldout for cell in crowded) > LOPSIDED
