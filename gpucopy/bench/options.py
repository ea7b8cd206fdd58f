"""What a benchmark's YAML holds. No torch here, so that the command line starts quickly."""

from dataclasses import dataclass, field
from typing import Any

DEFAULT_NUM_SAMPLES = 1000  # in a draw from a function


@dataclass(frozen=True, kw_only=True)
class Study:
    """A set of generators against a set of metrics.

    Args:
        title: The page's heading.
        train: Any source that evaluate takes, or "moons:NOISE", or "tiles:SIDE" for the demo's photographs.
        heldout: Real data that no generator sees. Built-in data brings its own.
        train_size: Train on the first so many. The rest serve as unseen real images.
        unseen_size: Use only so many of those.
        heldout_size: Use the first so many held-out images.
        num_samples: Samples in a draw, unless a generator sets its own. By default 1,000, or all of a ready set.
        seeds: Draws from each generator. A ready set gives fewer if it runs out of samples.
        generators: Each has a name, and samples or a kind with args and a sweep. See docs/benchmarking.md.
        metrics: The metrics to compute.
        plots: The values to plot. By default all.
        mark_maximum: Mark the point of each sweep at which this value is largest.
        when_quick: Values that replace these under --quick.
    """

    title: str = "Benchmark"
    train: str
    heldout: str | None = None
    train_size: int | None = None
    unseen_size: int | None = None
    heldout_size: int | None = None
    num_samples: int | None = None
    seeds: int = 3
    generators: list[dict[str, Any]]
    metrics: list[str] = field(default_factory=lambda: ["copy_rate", "ct", "frechet_distance", "precision_recall"])
    plots: list[str] = field(default_factory=list)
    mark_maximum: str | None = None
    when_quick: dict[str, Any] = field(default_factory=dict)
