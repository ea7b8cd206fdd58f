"""Self-contained HTML pages: templates with autoescaping, and pictures and plots as data URIs."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from PIL import Image

from gpucopy.embedding.embedded import Embedded
from gpucopy.report import summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from gpucopy.report.result import Report

PICTURE_SIDE = 192
COLOURS = ("#c2410c", "#1d5fa8", "#15803d", "#7e22ce", "#a16207", "#0e7490", "#be185d", "#52525b")


def render(template: str, **values: Any) -> str:
    import jinja2

    loader = jinja2.PackageLoader("gpucopy.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": summary.percent, "number": lambda x: "–" if x is None else f"{x:.4g}"}
    return environment.get_template(template).render(values)


def _data_uri(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


@contextmanager
def plotting(columns: int = 1, rows: int = 1) -> Iterator["Figure"]:
    """A figure in the house style, made without pyplot and its global state."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    style: Any = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False, "font.size": 9}
    style |= {"axes.prop_cycle": f"cycler(color={list(COLOURS)})", "svg.hashsalt": "gpucopy", "text.parse_math": False}
    with mpl.rc_context(style):
        yield Figure((4.2 * columns, 2.7 * rows), layout="constrained")


def plot_uri(figure: "Figure") -> str:
    """Call it inside `plotting`."""
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return _data_uri("svg+xml", file)


def _histogram(counts: dict[str, list[float]], real: str, label: str, log: bool = False) -> str:
    with plotting() as figure:
        axes = figure.subplots()
        for key, name in ("generated", "generated"), ("real", real):
            shares = [100 * count / sum(counts[key]) for count in counts[key]]
            axes.stairs(shares, counts["edges"], fill=True, alpha=0.55, label=name)
        axes.set(xlabel=label, ylabel="% of images", yscale="log" if log else "linear")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelleft=False)
        axes.legend()
        return plot_uri(figure)


def _picture(images: Embedded, position: int) -> str | None:
    pixels = images.picture(position)
    if pixels is None:
        return None
    image, file = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy()), io.BytesIO()
    kind = "png" if max(image.size) <= 96 else "jpeg"
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    image.save(file, kind, quality=88)
    return _data_uri(kind, file)


def _pictures(report: "Report") -> dict[tuple[str, int], str | None]:
    pairs = {"generated": report.closest, "heldout": report.audit.heldout_pairs, "train": report.audit.train_pairs}
    cells = report.ct_details["cells"] if report.ct_details else []
    wanted = {(role, pair.index) for role in pairs for pair in pairs[role]}
    wanted |= {("train", match.source) for matches in pairs.values() for match in matches}
    wanted |= {("train", image.source) for image in report.most_copied}
    wanted |= {("generated", position) for cell in cells for position in cell["examples"]}
    # In order, since a compressed archive can only be read forward.
    return {(role, at): _picture(report.images[role], at) for role, at in sorted(wanted) if role in report.images}


def render_report(report: "Report") -> str:
    real = "held-out" if report.counts["heldout"] else "training, each left out"
    details = report.ct_details
    return render(
        "report.html",
        report=report,
        summary=summary,
        pictures=_pictures(report),
        score_plot=_histogram(report.scores, real, "match score (0 is an exact copy)", log=True),
        distance_plot=details and _histogram(details["distances"], real, "distance to the nearest training image"),
    )
