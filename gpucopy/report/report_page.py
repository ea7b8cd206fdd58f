"""The page of a report."""

import collections
import itertools

import numpy as np

from gpucopy.report import page, summary
from gpucopy.report.findings import Findings, Label, Pair
from gpucopy.report.pictures import Key, encode_pictures

PICTURED_COPIES = 200
RELATIVES = 2  # copies, and as many duplicates, shown beside an image at risk


def render_report(report: Findings) -> str:
    group_of = {sample.index: sample.group for sample in report.samples}
    pictured = _varied(report.copies, group_of) if report.images else []
    neighbours = [pair for pair in report.closest if pair.kind is None]
    details = report.ct_details
    return page.render(
        "report.html",
        report=report,
        summary=summary,
        pictured=pictured,
        neighbours=neighbours,
        relatives=RELATIVES,
        group_of=group_of,
        group_numbers={label: number for number, label in enumerate(report.groups)},
        pictures=encode_pictures(report.images, _wanted_pictures(report, pictured + neighbours)),
        outside=_outside_path,
        alignment=lambda pair: _css_matrix(report.page.transforms.get(pair.index)),
        score_plot=_histogram(report.scores, "real", "match score (0 is an exact copy)", log=True),
        distance_plot=details
        and _histogram(details["distances"], "held-out", "distance to the nearest training image"),
    )


def _varied(copies: tuple[Pair, ...], group_of: dict[int, Label | None]) -> list[Pair]:
    """The copies to picture, in their order. Every kind and group gets one before any gets a second."""
    seen: dict[object, itertools.count[int]] = collections.defaultdict(itertools.count)
    ranks_in_group = [next(seen[copy.kind, group_of.get(copy.index)]) for copy in copies]
    chosen = sorted(range(len(copies)), key=ranks_in_group.__getitem__)[:PICTURED_COPIES]
    return [copies[number] for number in sorted(chosen)]


def _wanted_pictures(report: Findings, sample_pairs: list[Pair]) -> list[Key]:
    pairs = {"generated": sample_pairs, "heldout": report.audit.heldout_pairs}
    wanted = [key for role in pairs for pair in pairs[role] for key in ((role, pair.index), ("train", pair.source))]
    for image in report.at_risk:
        wanted += [("train", position) for position in (image.source, *image.duplicates[:RELATIVES])]
        wanted += [("generated", position) for position in image.copies[:RELATIVES]]
    for cell in report.ct_details["cells"] if report.ct_details else []:
        wanted += [("generated", position) for position in cell["examples"]]
    return wanted


def _outside_path(pair: Pair) -> str:
    """An SVG path over the places outside the pair's region, one rectangle for each run in a row."""
    changes = np.diff(~pair.mask, axis=1, prepend=False, append=False)
    rows, columns = changes.nonzero()
    runs = zip(rows[::2].tolist(), columns[::2].tolist(), columns[1::2].tolist(), strict=True)
    return "".join(f"M{start} {row}H{stop}v1H{start}z" for row, start, stop in runs)


def _css_matrix(transform: list[list[float]] | None) -> str:
    """The six numbers that lay the source over its copy. The shifts are in halves of the frame."""
    (a, c, x), (b, d, y), _ = np.eye(3) if transform is None else np.linalg.pinv(transform)
    return " ".join(f"{number:.4f}" for number in (a, b, c, d, x, y))


def _histogram(counts: dict[str, list[float]], real: str, label: str, log: bool = False) -> str:
    with page.plotting() as figure:
        axes = figure.subplots()
        for key, name in ("generated", "generated"), ("real", real):
            if total := sum(counts[key]):
                shares = [100 * count / total for count in counts[key]]
                axes.stairs(shares, counts["edges"], fill=True, alpha=0.55, label=name)
        axes.set(xlabel=label, ylabel="% of images", yscale="log" if log else "linear")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelleft=False)
        axes.legend()
        return page.plot_uri(figure)
