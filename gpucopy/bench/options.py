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
        train_size: Take only the first N images of train as the training set. The rest serve as unseen real images.
        unseen_size: Use at most N of those unseen images.
        heldout_size: Use only the first N held-out images.
        num_samples: The samples in one draw, unless a generator sets its own number. By default it is 1,000, or all of
            a saved set of samples.
        seeds: The number of draws from each generator. A saved set gives fewer if it runs out of samples.
        generators: The generators to compare, usually given in a --config file. See docs/benchmarking.md.
        metrics: The metrics to compute.
        plots: The values to plot. By default all.
        mark_maximum: Mark the point of each sweep at which this value is largest.
        when_quick: Options that override the others when --quick is given.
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
