"""What all pages share: templates with autoescaping, and plots as data URIs, so that a page is a single file."""

import base64
import functools
import hashlib
import html
import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from typing import TYPE_CHECKING, Any

from gpucopy.report import summary

if TYPE_CHECKING:
    import jinja2
    from matplotlib.figure import Figure

COLOURS = ("#c2410c", "#1d5fa8", "#15803d", "#7e22ce", "#a16207", "#0e7490", "#be185d", "#52525b")


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2

    loader = jinja2.PackageLoader("gpucopy.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": summary.percent, "counted": summary.counted, "number": _number}
    # The pages' content security policy lets this one script run, and no other.
    script = resources.files("gpucopy.report").joinpath("templates/pairs.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"script": script, "script_digest": digest}
    return environment


def _number(value: float | None) -> str:
    return "–" if value is None else f"{value:.4g}"


def in_frame(document: str) -> str:
    """For a notebook. The frame keeps the page's styles out of it."""
    style = "width:100%;height:720px;border:0"
    return f'<iframe srcdoc="{html.escape(document)}" sandbox="allow-scripts" style="{style}"></iframe>'


def data_uri(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


@contextmanager
def plotting(columns: int = 1, rows: int = 1) -> Iterator["Figure"]:
    """A figure in the house style, made without pyplot and its global state."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    style: Any = {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
        "legend.frameon": False,
        "font.size": 9,
        "svg.hashsalt": "gpucopy",  # the same plot gives the same file
        "text.parse_math": False,  # users' text stays text
    }
    with mpl.rc_context(style):
        yield Figure((4.2 * columns, 2.7 * rows), layout="constrained")


def plot_uri(figure: "Figure") -> str:
    """Call it inside `plotting`."""
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return data_uri("svg+xml", file)
