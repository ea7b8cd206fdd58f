"""A benchmark's results as JSON, CSV, a page and text for the terminal."""

import statistics
from pathlib import Path
from typing import Any

from gpucopy.bench.options import Study
from gpucopy.bench.plots import plot_means, point_label
from gpucopy.bench.summary import YES_OR_NO, Measurement, Outcome, grouped, summarise
from gpucopy.embedding.embedded import Embedded
from gpucopy.report import page
from gpucopy.stats.frechet import frechet_name, frechet_warning
from gpucopy.stats.intervals import Interval
from gpucopy.storage import to_csv, to_json, write_files

FORMAT, VERSION = "gpucopy-benchmark", 1


def interval_text(interval: Interval | None) -> str:
    return f"{interval.low:.4g} to {interval.high:.4g}" if interval else "no interval"


class Results:
    def __init__(self, outcomes: list[Outcome], study: Study, train: Embedded) -> None:
        self.study, self.made_by = study, train.made_by
        self.measurements = [each for outcome in outcomes for each in outcome.measurements]
        self.means, self.differences, self.notes = summarise(outcomes)

        # The values that tables show, with their headings. Those such as cell_z/7 are too many, and are only plotted.
        self.headings = {mean.name: mean.name for mean in self.means if "/" not in mean.name}
        if "frechet_distance" in self.headings:
            self.headings["frechet_distance"] = frechet_name((train.made_by or {}).get("backbone"))
            fewest = min(mean.samples for mean in self.means)
            if warning := frechet_warning(fewest, *train.features.shape):
                self.notes.append(warning)

    def save(self, out: Path) -> None:
        by_metric = grouped(self.measurements, lambda each: each.metric)
        seconds = {metric: statistics.median(each.seconds for each in group) for metric, group in by_metric.items()}
        stored = {
            "format": FORMAT,
            "version": VERSION,
            "study": vars(self.study),
            "features": self.made_by,
            "seconds": seconds,
            "means": [mean._asdict() for mean in self.means],
            "differences": [difference._asdict() for difference in self.differences],
            "notes": self.notes,
            "measurements": [each._asdict() for each in self.measurements],
        }
        rows = [each._asdict() | {"point": point_label(each.point)} for each in self.measurements]
        texts = {
            "benchmark.json": to_json(stored),
            "benchmark.csv": to_csv(list(Measurement._fields), rows),
            "index.html": self._page(seconds, out),
        }
        write_files(out, texts)

    def _page(self, seconds: dict[str, float], out: Path) -> str:
        """Also writes each plot as a PNG file."""
        # Each sweep has a plot of its own, and the generators without one share a plot.
        sections = grouped(self.means, lambda mean: mean.generator if mean.point else "")
        plots = {
            title: plot_means(means, self.study, self.headings, out / f"plot-{number}.png")
            for number, (title, means) in enumerate(sections.items(), 1)
        }
        means = grouped(self.means, lambda mean: (mean.generator, point_label(mean.point)))
        differences = grouped(self.differences, lambda each: (each.generator, point_label(each.point), each.baseline))
        return page.render(
            "benchmark.html",
            study=self.study,
            notes=self.notes,
            plots=plots,
            headings=self.headings,
            means=_by_name(means),
            differences=_by_name(differences),
            seconds=seconds,
            interval_text=interval_text,
        )

    def __str__(self) -> str:
        """The generators without a sweep, and their differences from the first. The page has the rest."""
        figures = [(mean.generator, mean.name, mean.mean, mean.interval) for mean in self.means if not mean.point]
        for each in self.differences:
            if not each.point and each.baseline == self.differences[0].baseline:
                figures.append((f"{each.generator} minus {each.baseline}", each.name, each.difference, each.interval))

        width = max(map(len, self.headings.values()), default=0)
        lines = []
        for title, group in grouped(figures, lambda figure: figure[0]).items():
            lines.append(f"{title}, with 95% intervals:")
            for _, name, value, interval in group:
                if name in self.headings and not name.endswith(YES_OR_NO):
                    lines.append(f"  {self.headings[name]:<{width}}  {value:.4g} ({interval_text(interval)})")
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


def _by_name(rows: dict[Any, list[Any]]) -> dict[Any, dict[str, Any]]:
    return {row: {cell.name: cell for cell in cells} for row, cells in rows.items()}
