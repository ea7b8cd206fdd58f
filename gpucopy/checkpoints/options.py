"""How checkpoints are loaded and sampled. No torch here, so that the command line starts quickly."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How to load and sample each checkpoint.

    Args:
        model: The import path of the model's class. Leave it out for diffusers folders and ready samples.
        model_args: Its arguments, over those that a Lightning checkpoint saved.
        sample: The model's method that takes n, or the import path of a function of (model, n).
        sample_args: Further arguments for it, or for a diffusers pipeline.
        num_samples: Samples per checkpoint.
        sample_batch_size: The most samples to ask for in one call. By default all, or 64 from a pipeline.
        ema: Use averaged weights where a checkpoint has them.
        state_key: The checkpoint's entry that holds the weights, if its name is unusual.
        pipeline: The diffusers pipeline that checkpoint-N folders belong to, if not the run's own.
        allow_pickle: Load checkpoints that hold pickled objects. They can run any code.
    """

    model: str | None = None
    model_args: dict[str, Any] = field(default_factory=dict)
    sample: str = "sample"
    sample_args: dict[str, Any] = field(default_factory=dict)
    num_samples: int = 2000
    sample_batch_size: int | None = None
    ema: bool = True
    state_key: str | None = None
    pipeline: str | None = None
    allow_pickle: bool = False
