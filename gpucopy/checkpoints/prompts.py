"""Gives each sample of a conditional model its prompt or class."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpucopy.checkpoints.layout import denoiser_name
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.checkpoints.pipelines import call_pipeline
from gpucopy.errors import InputError
from gpucopy.monitor.batches import Group
from gpucopy.monitor.sampling import Sample, bind_sample
from gpucopy.randomness import seeded_sample
from gpucopy.sources.label_files import CAPTION_COLUMNS, CLASS_COLUMNS, LABEL_SUFFIXES, read_entries
from gpucopy.sources.labels import image_captions
from gpucopy.sources.opening import PREFIXES, open_source

# The names under which a pipeline or a user's function may take them.
TEXT_ARGUMENTS, CLASS_ARGUMENTS = ("prompt", "prompts"), ("class_labels", "labels", "y")


class Plan(NamedTuple):
    """How to sample one model."""

    sample: Sample
    groups: list[Group]  # each sample's prompt or class; empty for an unconditional model
    note: str | None = None


class Prompts:
    """The prompts or classes of a sweep. They are read before any model is, so that a mistake shows at once."""

    def __init__(self, options: ModelOptions, train: Any, seed: int, for_pipelines: bool) -> None:
        self._options, self._seed = options, seed
        self._calls_pipeline = for_pipelines and options.sample == "sample"
        self._arguments = dict(options.sample_args)
        self._given: list[str] = []
        self._given_classes: list[str] = []  # the same, unless a file has a column of each kind
        self._captions: list[str] = []
        self._why_no_captions = ""

        in_arguments = self._take_from_arguments()
        if options.prompts:
            self._given = _read_prompts(options.prompts, (*CAPTION_COLUMNS, *CLASS_COLUMNS))
            self._given_classes = _read_prompts(options.prompts, (*CLASS_COLUMNS, *CAPTION_COLUMNS))
        elif options.classes:
            self._given_classes = [str(number) for number in range(options.classes)]
        elif in_arguments:
            self._given = self._given_classes = in_arguments
        elif self._calls_pipeline:
            try:
                self._captions = image_captions(open_source(train, "train"))
            except InputError as error:  # which matters only if the pipeline turns out to take prompts
                self._why_no_captions = str(error)

    def _take_from_arguments(self) -> list[str]:
        """A pipeline's prompt or class may also stand in `sample_args`."""
        names = [name for name in ("prompt", "class_labels") if self._calls_pipeline and name in self._arguments]
        if not names:
            return []
        if self._options.prompts or self._options.classes:
            raise InputError(f"--sample-args has {names[0]}, so --prompts and --classes cannot be given too")
        value = self._arguments.pop(names[0])
        return [str(each) for each in (value if isinstance(value, list) else [value])]

    def stamp(self) -> str:
        """Text that changes whenever the prompts or classes do."""
        return repr([self._given, self._given_classes, self._captions])

    def plan(self, model: Any, device: torch.device) -> Plan:
        if self._calls_pipeline:
            function: Callable[..., Any] = functools.partial(call_pipeline, model)
            parameters = inspect.signature(model).parameters
        else:
            function = bind_sample(self._options.sample, model)
            parameters = inspect.signature(function).parameters
        argument, choices = self._choose(model, parameters)
        groups = _one_for_each_sample(choices, self._options.num_samples, self._seed)
        as_tensor = argument in CLASS_ARGUMENTS and not self._calls_pipeline

        def sample(numbers: range) -> Any:
            batch: Any = groups[numbers.start : numbers.stop]
            condition = {argument: torch.tensor(batch, device=device) if as_tensor else batch} if argument else {}
            return function(len(numbers), **self._arguments, **condition)

        note = None
        if unused := len(set(choices) - set(groups)):
            note = f"{unused:,} of the prompts or classes got no sample. With --num-samples {len(choices)}, all do."
        return Plan(sample, groups, note)

    def _choose(self, model: Any, parameters: Mapping[str, inspect.Parameter]) -> tuple[str | None, Sequence[Group]]:
        """The name of the argument that takes prompts or classes, and what to give it."""
        free = {name: parameter for name, parameter in parameters.items() if name not in self._arguments}
        text_argument = next((name for name in TEXT_ARGUMENTS if name in free), None)
        class_argument = next((name for name in CLASS_ARGUMENTS if name in free), None)
        if text_argument and self._given:
            return text_argument, self._given
        if class_argument and self._given_classes:
            return class_argument, _class_numbers(self._given_classes, getattr(model, "labels", None))
        if self._given_classes:
            names = CLASS_ARGUMENTS if self._options.classes else (*TEXT_ARGUMENTS, *CLASS_ARGUMENTS)
            raise InputError(f"it was given prompts or classes, but its sampler has no argument {' or '.join(names)}")

        if self._calls_pipeline and text_argument:
            if not self._captions:
                raise InputError(
                    "it needs --prompts, such as a text file with one prompt on each line, because no captions could "
                    f"be read for the training images ({self._why_no_captions})"
                )
            return text_argument, self._captions
        if self._calls_pipeline and class_argument and (count := _class_count(model)):
            return class_argument, range(count)
        for name in filter(None, (text_argument, class_argument)):
            if free[name].default is inspect.Parameter.empty:
                raise InputError(f"its sampler needs {name}. Give --prompts, or --classes.")
        return None, []


def _read_prompts(location: str, columns: Sequence[str]) -> list[str]:
    path = Path(location).expanduser()
    is_named_data_set = location.startswith(tuple(PREFIXES))
    if path.suffix.lower() in LABEL_SUFFIXES and not path.is_dir() and not is_named_data_set:
        return [entry.label for entry in read_entries(path, columns) if entry.label]
    return image_captions(open_source(location, "prompts"))


def _class_numbers(labels: list[str], numbers_by_name: Any) -> list[int]:
    """DiT's pipeline knows its classes' names."""
    known = numbers_by_name if isinstance(numbers_by_name, Mapping) else {}
    for label in labels:
        if not label.isdecimal() and label not in known:
            raise InputError(f"it takes class numbers, such as 0 or 207, but was given {label!r:.60}")
    return [int(label) if label.isdecimal() else known[label] for label in labels]


def _class_count(pipeline: Any) -> int | None:
    config = getattr(pipeline, denoiser_name(pipeline.components)).config
    return config.get("num_class_embeds") or config.get("num_embeds_ada_norm")


def _one_for_each_sample(choices: Sequence[Group], count: int, seed: int) -> list[Group]:
    """The choices in order, over and over. If there are more than `count`, a seeded random selection of them."""
    if len(choices) > count:
        return [choices[index] for index in seeded_sample(len(choices), count, seed).tolist()]
    return [choices[number % len(choices)] for number in range(count)] if choices else []
