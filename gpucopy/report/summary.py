"""A report in plain language, for the terminal and for the page."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpucopy.report.result import Report

_EXPLANATIONS = {
    "copying": "{copies:,} of {generated:,} samples copy {sources:,} training image{s}, far more than chance explains.",
    "overfitting": "No single copy stands out, but the samples lean toward the training set by both C_T and the "
    "modified C_T. Look at the closest pairs.",
    "low diversity": "No copies were found. The samples are less varied than real images, which can lower C_T "
    "without any copying.",
    "underfitting": "No copies were found. The samples lie farther from the training set than real images do.",
    "nothing found": "The samples match training images no more often than real, unseen images would.",
}
_QUALITY = {"frechet_distance": "Fréchet distance", "kernel_distance": "KID"}


def percent(share: float) -> str:
    return f"{100 * share:.1f}%" if share >= 0.01 else f"{100 * share:.2g}%"


def explanation(report: "Report") -> str:
    if not report.copies and report.detection_limit >= 1:
        return "These sets are too small to show copying at any rate. Look at the closest pairs."
    sources, generated = report.distinct_sources, report.counts["generated"]
    wording = _EXPLANATIONS[report.verdict]
    return wording.format(copies=len(report.copies), generated=generated, sources=sources, s="s" * (sources != 1))


def figures(report: "Report") -> list[tuple[str, str, str]]:
    """Each headline figure's label, value and remark."""
    low, high = map(percent, report.copy_rate_interval)
    if report.copies:
        rows = [("Copy rate", percent(report.copy_rate), f"95% interval {low} to {high}")]
    else:
        rows = [("Copy rate", f"none found above {percent(report.detection_limit)}", "the limit at these sample sizes")]
    if report.ct is None:
        why = "no cell has enough samples" if report.counts["heldout"] else "it needs held-out images"
        rows.append(("C_T", "not computed", why))
    else:
        pvalue = f"p = {report.ct_pvalue:.2g}" if (report.ct_pvalue or 0) >= 1e-9 else "p < 1e-9"
        rows.append(("C_T", f"{report.ct:+.2f}", f"{pvalue}; negative is closer to the training set"))
    if report.modified_ct is not None:
        rows.append(("Modified C_T", f"{report.modified_ct:+.2f}", "low diversity does not lower it"))
    shares = {"held-out": report.audit.heldout, "training": report.audit.train}
    real = ", ".join(f"{percent(share)} of {role} images" for role, share in shares.items() if share is not None)
    rows.append(("Near-duplicates", f"{percent(report.audit.generated)} of samples", real))
    return rows


def quality_figures(report: "Report") -> list[tuple[str, str]]:
    labels = _QUALITY | ({"frechet_distance": "FID"} if report.settings["backbone"] == "inception" else {})
    return [(labels.get(name, name.title()), f"{value:.4g}") for name, value in (report.quality or {}).items()]


def counts(report: "Report") -> str:
    words = {"generated": "generated", "train": "training", "heldout": "held-out"}
    sizes = ", ".join(f"{count:,} {words[role]}" for role, count in report.counts.items() if count)
    skipped = sum(map(len, report.skipped.values()))
    return sizes + (f"; {skipped:,} skipped as corrupt" if skipped else "")


def as_text(report: "Report") -> str:
    rows = [(label, f"{value} ({remark})" if remark else value) for label, value, remark in figures(report)]
    rows += [*quality_figures(report), ("Images", counts(report))]
    notes = [f"Note: {note}" for note in report.notes]
    lines = [f"  {label:<17}{value}" for label, value in rows]
    return "\n".join([f"Verdict: {report.verdict}. {explanation(report)}", *lines, *notes])
