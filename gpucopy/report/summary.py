"""Findings in plain language, for the terminal and for the page."""

import collections
from typing import NamedTuple

from gpucopy.report.findings import Findings
from gpucopy.stats.frechet import frechet_name

_WITHOUT_COPIES = {
    "overfitting": "No copies were found, but the samples lie clearly closer to the training images than unseen real "
    "images do. Look at the closest pairs.",
    "low diversity": "No copies were found. The samples are less varied than real images.",
    "underfitting": "No copies were found. The samples lie clearly farther from the training images than unseen real "
    "images do.",
    "nothing found": "No copies were found.",
}
_QUALITY_LABELS = {
    "kernel_distance": "KID",
    "fld": "FLD",
    "fld_gap": "FLD generalisation gap",
    "inception_score": "Inception Score",
}
_ROLE_WORDS = {"generated": "generated", "train": "training", "heldout": "held-out"}
GROUPS_PRINTED = 5

_WEAK = "Weaker matches, where samples have them more often than real images do."
_WHOLE = "Copies of a whole training image, through noise, blur, compression, recolouring, mirroring and quarter turns."
_PARTS = "Crops, reused backgrounds and pasted parts that cover a seventh of the frame or more"
_NEVER = "Copies of a style, a character or an idea, or of images that were not given as training images."
# By the evidence: what was looked for, and what was not.
_SCOPE = {
    "features": (
        ["Samples whose features all but equal a training image's.", _WEAK],
        ["No pair of pictures was verified, because only features were compared.", "Copies of part of an image."],
    ),
    "thumbnails": (
        [_WHOLE, _WEAK],
        ["Deep crops and copies of part of an image: only 32 × 32 pixels of each image were compared."],
    ),
    "details": (
        [_WHOLE, _WEAK, f"{_PARTS}, among each sample's nearest training images."],
        ["Rotated copies, and parts of training images that are not among a sample's nearest. Those need DINOv2."],
    ),
    "patches": ([_WHOLE, f"{_PARTS}, at any rotation.", _WEAK], ["Smaller parts, and parts that have no texture."]),
}


class Figure(NamedTuple):
    label: str
    value: str
    remark: str = ""


def percent(share: float) -> str:
    return f"{100 * share:.1f}%" if share >= 0.01 else f"{100 * share:.2g}%"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """
    >>> counted(1, "copy", "copies"), counted(1200, "image")
    ('1 copy', '1,200 images')
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def headline(report: Findings) -> str:
    return "not a valid check" if report.problems and not report.copies else report.verdict


def explanation(report: Findings) -> str:
    if report.copies:
        verb = "copies" if len(report.copies) == 1 else "copy"
        samples = counted(report.counts["generated"], "sample")
        return f"{len(report.copies):,} of {samples} {verb} {counted(report.distinct_sources, 'training image')}."
    if report.problems:
        return "This result cannot be trusted, because of how the check was set up."
    return _WITHOUT_COPIES[report.verdict]


def figures(report: Findings) -> list[Figure]:
    low, high = map(percent, report.copy_rate_interval)
    rows = [Figure("Copy rate", percent(report.copy_rate), f"95% interval {low} to {high}")]
    if report.copies:
        kinds = collections.Counter(copy.kind for copy in report.copies)
        tally = ", ".join(f"{kinds[kind]:,} {kind}" for kind in ("whole", "partial", "likely") if kinds[kind])
        unverified = "a likely copy is a close match that was not verified" if kinds["likely"] else "each was verified"
        rows.append(Figure("Copies", tally, unverified))
    rows.append(_detection_limit(report))
    if report.ct is not None:
        pvalue = f"p = {report.ct_pvalue:.2g}" if (report.ct_pvalue or 0) >= 1e-9 else "p < 1e-9"
        meaning = "below 0, samples are closer to the training set than held-out images are"
        rows.append(Figure("C_T", f"{report.ct:+.2f}", f"{pvalue}; {meaning}"))
    if report.modified_ct is not None:
        rows.append(
            Figure(
                "Modified C_T",
                f"{report.modified_ct:+.2f}",
                "copying lowers both C_Ts; a lack of variety only the first",
            )
        )
    if report.blank:
        rows.append(Figure("Blank samples", f"{report.blank:,}", "they show nothing, and are not copies"))
    if report.audit.generated > report.copy_rate:
        remark = "samples that nearly equal a training image, copies included"
        rows.append(Figure("Near-duplicates", percent(report.audit.generated), remark))
    if report.audit.train is not None:
        rows.append(Figure("Duplicates", percent(report.audit.train), "training images that have a duplicate"))
    if report.audit.heldout is not None:
        rows.append(Figure("Leaks", percent(report.audit.heldout), "held-out images that are also training images"))
    return rows


def _detection_limit(report: Findings) -> Figure:
    if report.detection_limit >= 1:
        return Figure("Weak matches", "not judged", "these sets are too small to tell them from chance")
    fewest = round(report.detection_limit * report.counts["generated"])
    remark = "a few close but unverified matches arise by chance, so fewer are not counted as copies"
    return Figure("Weak matches", f"need {counted(fewest, 'sample')}", remark)


def quality_figures(report: Findings) -> list[Figure]:
    labels = _QUALITY_LABELS | {"frechet_distance": frechet_name(report.settings["backbone"])}
    return [Figure(labels.get(name, name.title()), f"{value:.4g}") for name, value in (report.quality or {}).items()]


def counts(report: Findings) -> str:
    sizes = ", ".join(f"{count:,} {_ROLE_WORDS[role]}" for role, count in report.counts.items() if count)
    skipped = sum(map(len, report.skipped.values()))
    return sizes + (f"; {skipped:,} skipped as corrupt" if skipped else "")


def scope(report: Findings) -> tuple[list[str], list[str]]:
    """What was looked for, and what was not."""
    if "evidence" not in report.settings:  # version 1 of the report
        return [_WEAK], ["No pair of pictures was verified.", _NEVER]
    looked_for, passed_over = _SCOPE[report.settings["evidence"]]
    if report.detection_limit >= 1:
        looked_for = [line for line in looked_for if line != _WEAK]
        passed_over = [*passed_over, "Weaker matches: these sets are too small to tell them from chance."]
    return looked_for, [*passed_over, _NEVER]


def _group_lines(report: Findings) -> list[str]:
    copying = [group for group in report.groups.values() if group.copies]
    if not copying:
        return []
    lines = [f"Copies are in {len(copying):,} of {counted(len(report.groups), 'group')}:"]
    for group in copying[:GROUPS_PRINTED]:
        lines.append(f"  {group.label!r:.70}: {group.copies:,} of {group.samples:,} ({percent(group.rate)})")
    return lines + ["  The page ranks them all."] * (len(copying) > GROUPS_PRINTED)


def as_text(report: Findings) -> str:
    rows = [*figures(report), *quality_figures(report)]
    rows += [Figure(name, "not computed", reason) for name, reason in report.left_out.items()]
    rows.append(Figure("Images", counts(report)))
    width = max(len(row.label) for row in rows) + 2

    lines = [f"Verdict: {headline(report)}. {explanation(report)}"]
    lines += [f"  {label:<{width}}{value}" + (f" ({remark})" if remark else "") for label, value, remark in rows]
    lines += _group_lines(report)
    lines += [f"Problem: {problem}" for problem in report.problems]
    lines += [f"Note: {note}" for note in report.notes]
    return "\n".join(lines)
