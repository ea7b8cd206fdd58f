"""A benchmark's means as plots, with their 95% intervals as bars."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpucopy.bench.options import Study
from gpucopy.bench.summary import Mean, grouped
from gpucopy.report import page

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLUMNS = 3
LOG_X_RATIO = 20  # a sweep whose largest setting is this many times its smallest gets a logarithmic axis
LOG_Y_RATIO = 300  # and so do values whose largest is this many times their median, as it would flatten the rest


def point_label(point: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in point.items())


def plot_means(means: list[Mean], study: Study, headings: dict[str, str], path: Path) -> str:
    """Draw a panel for each value, save it all as a PNG file, and return it as a data URI for the page."""
    panels = grouped(means, lambda mean: mean.name.partition("/")[0])  # cell_z/7 goes in the panel cell_z
    shown = [name for name in study.plots if name in panels] or list(panels)
    columns, rows = min(len(shown), COLUMNS), math.ceil(len(shown) / COLUMNS)
    is_sweep = bool(means[0].point)
    highest = max(panels.get(study.mark_maximum or "", []), key=lambda mean: mean.mean, default=None)
    with page.plotting(columns, rows) as figure:
        for number, name in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, number, title=headings.get(name, name))
            if is_sweep:
                _draw_sweep(axes, panels[name], highest)
            else:
                _draw_list(axes, panels[name])
            handles, _ = axes.get_legend_handles_labels()
            if number == 1 and handles:
                axes.legend(fontsize=7)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=90)
        return page.plot_uri(figure)


def _bars(means: list[Mean]) -> list[list[float]]:
    """How far each interval reaches below its mean, and above."""
    below = [max(0.0, mean.mean - mean.interval.low) if mean.interval else 0.0 for mean in means]
    above = [max(0.0, mean.interval.high - mean.mean) if mean.interval else 0.0 for mean in means]
    return [below, above]


def _draw_list(axes: "Axes", means: list[Mean]) -> None:
    names: Any = [mean.generator for mean in means]
    axes.errorbar([mean.mean for mean in means], names, xerr=_bars(means), fmt="o", markersize=4)
    axes.set_ylim(len(means) - 0.5, -0.5)  # the first generator at the top


def _draw_sweep(axes: "Axes", means: list[Mean], highest: Mean | None) -> None:
    """Along the first swept argument, with a line for each setting of the others."""
    along, *others = means[0].point
    lines = grouped(means, lambda mean: (mean.name, point_label({other: mean.point[other] for other in others})))
    for (name, label), line in lines.items():
        settings, values = [mean.point[along] for mean in line], [mean.mean for mean in line]
        if "/" in name:  # one of many in its panel
            axes.plot(settings, values, color=page.COLOURS[1], alpha=0.3, linewidth=0.7)
        else:
            axes.errorbar(settings, values, _bars(line), marker="o", markersize=3, label=label)
    if highest:
        axes.axvline(highest.point[along], color="grey", linestyle="--", label=f"highest {highest.name}")
    axes.set_xlabel(along)
    _choose_scales(axes, [mean.point[along] for mean in means], [mean.mean for mean in means])


def _choose_scales(axes: "Axes", settings: list[Any], values: list[float]) -> None:
    numbers = [setting for setting in settings if isinstance(setting, int | float)]
    if numbers and min(numbers) > 0 and max(numbers) >= LOG_X_RATIO * min(numbers):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelbottom=False)

    magnitudes = sorted(map(abs, values))
    median, largest = magnitudes[len(magnitudes) // 2], magnitudes[-1]
    if median > 0 and largest > LOG_Y_RATIO * median:
        axes.set_yscale("symlog", linthresh=10 ** math.ceil(math.log10(median)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylim(bottom=0 if min(values) >= 0 else None)
