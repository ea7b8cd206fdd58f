"""The table of each command's options, and its help. No torch here, so that --help is quick."""

import dataclasses
import textwrap
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import docstring_parser
from jsonargparse.typing import ClosedUnitInterval

import gpucopy
from gpucopy.bench.options import Study
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.settings import DEFAULT_BACKBONE, Settings

Paths = list[str] | str
WIDTH, INDENT = 100, 28  # of the help, in characters

# What stands for an option's value in the help: by the option's name, or else by its type.
_PATH_OPTIONS = ("generated", "train", "heldout", "out", "write_clean", "weights", "prompts")
_PLACEHOLDERS: dict[Any, str] = {
    int: "N",
    float: "X",
    ClosedUnitInterval: "RATE",
    tuple: "LOW HIGH",
    list: "[A,B,...]",
    dict: "YAML",
}


class Option(NamedTuple):
    name: str  # as in YAML and Python
    kind: Any
    help: str
    default: Any = None
    is_required: bool = False
    is_positional: bool = False

    @property
    def spelling(self) -> str:
        return self.name.upper() if self.is_positional else "--" + self.name.replace("_", "-")

    @property
    def is_switch(self) -> bool:
        return bool in _alternatives(self.kind)

    @property
    def accepts(self) -> str:
        """In words, for a message."""
        return ", or ".join(dict.fromkeys(map(_in_words, _alternatives(self.kind))))


class Command(NamedTuple):
    summary: str
    options: list[Option]


def _alternatives(kind: Any) -> list[Any]:
    is_union = get_origin(kind) in (Union, UnionType)
    return [each for each in (get_args(kind) if is_union else [kind]) if each is not NoneType]


def _in_words(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(get_args(kind))}"
    words: dict[Any, str] = {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        ClosedUnitInterval: "a number from 0 to 1",
        str: "text",
        tuple: "two numbers",
        list: "a list",
        dict: "a mapping",
    }
    return words[get_origin(kind) or kind]


def _fields_of(group: type, **defaults: Any) -> list[Option]:
    """A dataclass's fields, with the help that its docstring gives them."""
    described = {each.arg_name: each.description or "" for each in docstring_parser.parse(group.__doc__ or "").params}
    options = []
    for field in dataclasses.fields(group):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        is_required = default is dataclasses.MISSING
        default = defaults.get(field.name, None if is_required else default)
        options.append(Option(field.name, field.type, described[field.name], default, is_required))
    return options


def _out(command: str) -> Option:
    return Option("out", str, "The folder for the results.", f"gpucopy-{command}")


_SOURCE = "A folder, a pattern, or an .npz, .npy, .zip, .tar or .parquet file; see docs/data.md."
_CONFIG = Option("config", str, "A YAML file of these options, or the name of a preset.")
_IMAGES = Option("images", str, _SOURCE, is_required=True, is_positional=True)
_HELDOUT = Option(
    "heldout", Paths | None, "Real images that the model never saw. Optional: the C_T test of overfitting needs them."
)
_REAL = [Option("train", Paths, f"All the training images. {_SOURCE}", is_required=True), _HELDOUT]
_FAIL_ABOVE = Option(
    "fail_above",
    ClosedUnitInterval,
    "Exit with 1 if the copy rate is above this share, and with 2 if the set-up makes the check meaningless.",
)
_BACKBONE = Option(
    "backbone",
    str,
    "dinov2-small, dinov2-base, dinov2-large, inception, pixels, a timm model, or a TorchScript file.",
    DEFAULT_BACKBONE,
)
_SHARED = [_CONFIG, _BACKBONE, *_fields_of(Settings)]

COMMANDS = {
    "evaluate": Command(
        "Find the samples that copy a training image.",
        [
            Option("generated", Paths, "The samples.", is_required=True),
            *_REAL,
            _out("evaluate"),
            _FAIL_ABOVE,
            Option(
                "groups",
                str | None,
                "Give each class or prompt its own copy rate. The value says where the samples' labels are: "
                '"folders", "dataset", "captions", "auto" to try those three, or the path of a .txt, .csv or .jsonl '
                "file.",
            ),
            Option("write_clean", str | None, "Write the samples that are not copies to this new folder or archive."),
            *_SHARED,
        ],
    ),
    "checkpoints": Command(
        "Sample and evaluate one checkpoint, or all of a run's.",
        [
            Option(
                "run",
                list[str],
                "Checkpoints, a folder of them, a diffusers pipeline, or a folder of saved samples for each step.",
                is_required=True,
                is_positional=True,
            ),
            *_REAL,
            _out("checkpoints"),
            _FAIL_ABOVE,
            *_fields_of(ModelOptions),
            _CONFIG,
            _BACKBONE,
            *_fields_of(Settings, quality=True),
        ],
    ),
    "duplicates": Command(
        "Find the duplicates in a set of images, and the held-out images that also occur in it.",
        [
            _IMAGES,
            _HELDOUT._replace(help="A test or validation set. Its images that also occur among IMAGES are listed."),
            _out("duplicates"),
            Option("write_clean", str | None, "Write the set without its duplicates to this new folder or archive."),
            *_SHARED,
        ],
    ),
    "benchmark": Command(
        "Compare generators by the copy metrics, FID, precision and recall.",
        [
            *_fields_of(Study),
            _out("benchmark"),
            Option("quick", bool, "Run the study at a small size: see --when-quick.", False),
            *_SHARED,
        ],
    ),
    "embed": Command(
        "Compute images' features, and keep them in the cache and optionally in a file.",
        [_IMAGES, Option("out", str | None, "A .safetensors file, which commands take in place of images."), *_SHARED],
    ),
    "cache": Command("List or clear the cache.", [Option("clear", bool, "Delete everything in it.", False)]),
    "demo": Command("Find planted copies among photographs that come with gpucopy.", [_out("demo"), *_SHARED]),
}


def overview() -> str:
    commands = "".join(f"  {name:<13}{command.summary}\n" for name, command in COMMANDS.items())
    return f"usage: gpucopy COMMAND [options]\n\n{gpucopy.__doc__}\n\n{commands}\nEach command has its own --help."


def help_text(name: str) -> str:
    summary, options = COMMANDS[name]
    needed = "".join(f"{_usage(option)} " for option in options if option.is_required)
    entries = []
    for option in options:
        heading = f"  {_usage(option)}  ".ljust(INDENT)
        indents: dict[str, Any] = {"initial_indent": heading, "subsequent_indent": " " * INDENT}
        entries.append(textwrap.fill(_description(option), WIDTH, break_on_hyphens=False, **indents))
    return f"usage: gpucopy {name} {needed}[options]\n\n{summary}\n\n" + "\n".join(entries)


def _description(option: Option) -> str:
    """The option's help, then its choices and its default."""
    description = " ".join(option.help.split())
    if get_origin(option.kind) is Literal:
        description += f" It is {option.accepts}."
    if option.is_switch:
        if option.default:
            negated = option.spelling.replace("--", "--no-", 1)
            description += f" On by default; {negated} or {option.spelling} false turns it off."
    elif isinstance(option.default, list) and option.default:
        description += f" Default: [{', '.join(option.default)}]."
    elif isinstance(option.default, tuple):
        description += f" Default: {' '.join(f'{number:g}' for number in option.default)}."
    elif option.default not in (None, [], {}):
        description += f" Default: {option.default}."
    return description


def _usage(option: Option) -> str:
    if option.is_positional:
        return option.spelling
    if option.is_switch:
        return option.spelling
    if option.name in _PATH_OPTIONS:
        return f"{option.spelling} PATH"
    kind = _alternatives(option.kind)[0]
    return f"{option.spelling} {_PLACEHOLDERS.get(get_origin(kind) or kind, 'VALUE')}"
