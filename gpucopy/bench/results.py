"""A benchmark's measurements as CSV, JSON and a page of plots."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gpucopy.bench.options import Study
from gpucopy.report import page
from gpucopy.storage import to_csv, to_json, write_files

FORMAT, VERSION = "gpucopy-benchmark", 1
COLUMNS = 3


class Measurement(NamedTuple):
    generator: str
    point: dict[str, Any]  # of its sweep
    seed: int
    metric: str
    name: str
    value: float
    seconds: float  # that the metric took


class Mean(NamedTuple):
    generator: str
    point: dict[str, Any]
    name: str
    mean: float
    std: float  # over the seeds


def _grouped(items: Iterable[Any], key: Any) -> dict[Any, list[Any]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _label(point: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in point.items())


def average(rows: list[Measurement]) -> list[Mean]:
    means = []
    for (generator, _, name), group in _grouped(rows, lambda row: (row.generator, _label(row.point), row.name)).items():
        values = [row.value for row in group]
        spread = statistics.stdev(values) if len(values) > 1 else 0.0
        means.append(Mean(generator, group[0].point, name, statistics.fmean(values), spread))
    return means


def save(rows: list[Measurement], study: Study, made_by: dict[str, str] | None, out: Path) -> None:
    means, by_metric = average(rows), _grouped(rows, lambda row: row.metric)
    seconds = {metric: statistics.median(row.seconds for row in group) for metric, group in by_metric.items()}
    flat = [row._asdict() | {"point": _label(row.point)} for row in rows]
    stored = {"format": FORMAT, "version": VERSION, "study": vars(study), "features": made_by, "seconds": seconds}
    stored |= {"means": [mean._asdict() for mean in means], "measurements": [row._asdict() for row in rows]}
    names = [name for name in dict.fromkeys(mean.name for mean in means) if "/" not in name]
    lines = _grouped(means, lambda mean: (mean.generator, _label(mean.point)))
    table = {key: {mean.name: mean for mean in line} for key, line in lines.items()}
    sections = _grouped(means, lambda mean: mean.generator if mean.point else "")
    plots = {
        title: _plot(section, study, out / f"plot-{n}.png") for n, (title, section) in enumerate(sections.items(), 1)
    }
    html = page.render("benchmark.html", study=study, plots=plots, names=names, table=table, seconds=seconds)
    texts = {"benchmark.json": to_json(stored), "benchmark.csv": to_csv(list(Measurement._fields), flat)}
    write_files(out, texts | {"index.html": html})


def _plot(means: list[Mean], study: Study, path: Path) -> str:
    """A panel for each value. Values such as cell_z/7 share the panel cell_z."""
    panels = _grouped(means, lambda mean: mean.name.partition("/")[0])
    shown = [name for name in study.plots if name in panels] or list(panels)
    columns, rows = min(len(shown), COLUMNS), math.ceil(len(shown) / COLUMNS)
    marked = max(panels.get(study.mark_maximum, []), key=lambda mean: mean.mean, default=None)
    with page.plotting(columns, rows) as figure:
        for number, name in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, number, title=name)
            _draw_sweep(axes, panels[name]) if means[0].point else _draw_list(axes, panels[name])
            if marked and marked.point:
                axes.axvline(
                    next(iter(marked.point.values())), color="grey", linestyle="--", label=f"highest {marked.name}"
                )
            if number == 1 and axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize=7)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=90)
        return page.plot_uri(figure)


def _draw_sweep(axes: Any, means: list[Mean]) -> None:
    """Along the first swept argument, with a line for each setting of the others."""
    along = next(iter(means[0].point))
    lines = _grouped(means, lambda mean: (mean.name, _label(dict(itertools.islice(mean.point.items(), 1, None)))))
    for (name, label), line in lines.items():
        style = (
            {"color": page.COLOURS[1], "alpha": 0.3, "linewidth": 0.7}
            if "/" in name
            else {"marker": "o", "label": label}
        )
        places, heights = [mean.point[along] for mean in line], [mean.mean for mean in line]
        axes.errorbar(places, heights, None if "/" in name else [mean.std for mean in line], markersize=3, **style)
    axes.set_xlabel(along)
    numbers = [mean.point[along] for mean in means if isinstance(mean.point[along], int | float)]
    if numbers and 0 < 20 * min(numbers) <= max(numbers):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelbottom=False)
    sizes = sorted(abs(mean.mean) for mean in means)
    if sizes[-1] > 300 * sizes[len(sizes) // 2] > 0:  # one end would flatten the rest
        axes.set_yscale("symlog", linthresh=10 ** math.ceil(math.log10(sizes[len(sizes) // 2])))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylim(bottom=0 if min(mean.mean for mean in means) >= 0 else None)


def _draw_list(axes: Any, means: list[Mean]) -> None:
    names, values = [mean.generator for mean in means], [mean.mean for mean in means]
    axes.errorbar(values, names, xerr=[mean.std for mean in means], fmt="o", markersize=4)
    axes.invert_yaxis()
