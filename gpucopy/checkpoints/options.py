"""How checkpoints are loaded and sampled. No torch here, so that the command line starts quickly."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gpucopy.errors import InputError
from gpucopy.settings import check_whole


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How to load and sample each checkpoint.

    Args:
        model: The import path of the model's class. Leave it out for diffusers folders and saved samples.
        model_args: Arguments for the model's class. They override those that a Lightning checkpoint saved.
        sample: What draws n images: the name of a method of the model that takes n, or the import path of a function
            of (model, n).
        sample_args: Further arguments for that method or function, or for a diffusers pipeline.
        prompts: A .txt, .csv or .jsonl file of prompts or class numbers, or images that have captions. A
            text-to-image pipeline takes the training images' captions by default.
        classes: Sample a class-conditional model with the classes 0 to N - 1. A pipeline needs no such number.
        num_samples: Samples per checkpoint.
        sample_batch_size: The most samples to ask for in one call. By default all, or 64 from a pipeline.
            It halves whenever the GPU runs out of memory.
        ema: Use the averaged (EMA) weights where a checkpoint has them.
        state_key: The checkpoint's entry that holds the weights. Join the names of nested entries with dots.
        pipeline: The diffusers pipeline that was fine-tuned: a folder, or a name on the Hugging Face hub.
        pipeline_dtype: The precision of a pipeline. "auto" is half precision on a GPU, and float32 on a CPU.
        allow_pickle: Load checkpoints that hold pickled objects. They can run any code.
    """

    model: str | None = None
    model_args: dict[str, Any] = field(default_factory=dict)
    sample: str = "sample"
    sample_args: dict[str, Any] = field(default_factory=dict)
    prompts: str | None = None
    classes: int | None = None
    num_samples: int = 2000
    sample_batch_size: int | None = None
    ema: bool = True
    state_key: str | None = None
    pipeline: str | None = None
    pipeline_dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    allow_pickle: bool = False

    def __post_init__(self) -> None:
        for name in ("num_samples", "sample_batch_size", "classes"):
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name))
        if self.prompts and self.classes:
            raise InputError("give either --prompts or --classes, not both")
        if self.model and self.pipeline:
            raise InputError("give either --model, for a class of your own, or --pipeline, not both")
