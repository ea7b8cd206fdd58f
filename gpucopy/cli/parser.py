"""The commands' options, from the command line and from YAML."""

import difflib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser
from jsonargparse.typing import ClosedUnitInterval

import gpucopy
from gpucopy.bench.options import Study
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.errors import InputError
from gpucopy.settings import DEFAULT_BACKBONE, ROLES, Settings

Paths = list[str] | str

_COMMANDS = {
    "evaluate": "Does a set of samples copy the training set?",
    "checkpoints": "Sample and evaluate one checkpoint, or all of a run's.",
    "benchmark": "Set the copy metrics beside FID, precision and recall.",
    "embed": "Embed images into the cache, and optionally into a file.",
    "cache": "List or clear the cached features.",
    "demo": "Find planted copies among photographs that come with the installation.",
}
_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    ClosedUnitInterval: "a number from 0 to 1",
    str: "text",
    tuple: "two numbers",
    list: "a list",
    dict: "a mapping",
}
_SOURCE = "A folder, pattern, .npz, .npy, .zip, .tar or .parquet; see docs/data.md."


def _command_parser(command: str) -> ArgumentParser:
    usage = "%(prog)s " + {"checkpoints": "RUN... ", "embed": "IMAGES "}.get(command, "") + "[options]"
    parser = ArgumentParser(prog=f"gpucopy {command}", description=_COMMANDS[command], usage=usage, exit_on_error=False)
    if command == "cache":
        parser.add_argument("--clear", type=bool, default=False, help="Delete them.")
        return parser
    parser.add_argument("--config", action="config", help="A YAML file of these options, or a preset's name.")
    if command == "checkpoints":
        parser.add_argument("run", nargs="+", help="Checkpoints, a folder of them, or a diffusers pipeline.")
    if command == "embed":
        parser.add_argument("images", type=str, help=_SOURCE)
        parser.add_argument("--out", type=str | None, help="A .safetensors file, which any command takes as a source.")
    else:
        parser.add_argument("--out", type=str, default=f"gpucopy-{command}", help="The folder for the results.")
    if command in ("evaluate", "checkpoints"):
        parser.add_argument("--train", type=Paths, required=True, help=f"All the training images. {_SOURCE}")
        parser.add_argument(
            "--heldout", type=Paths | None, help="Real images that the model never saw. C_T needs them."
        )
        parser.add_argument(
            "--fail_above", type=ClosedUnitInterval, help="Exit with 1 above this copy rate, from 0 to 1."
        )
    if command == "evaluate":
        parser.add_argument("--generated", type=Paths, required=True, help="The samples.")
    backbones = "dinov2-small, dinov2-base, dinov2-large, inception, pixels, or a timm model."
    parser.add_argument("--backbone", type=str, default=DEFAULT_BACKBONE, help=backbones)
    if command == "checkpoints":
        parser.add_class_arguments(ModelOptions)
    if command == "benchmark":
        parser.add_argument("--quick", type=bool, default=False, help="Run the small size, on built-in data.")
        parser.add_class_arguments(Study)
    parser.add_class_arguments(Settings)
    if command == "checkpoints":
        parser.set_defaults(quality=True)
    return parser


def _overview() -> str:
    commands = "".join(f"  {name:<13}{summary}\n" for name, summary in _COMMANDS.items())
    return f"usage: gpucopy COMMAND [options]\n\n{gpucopy.__doc__}\n\n{commands}\nEach command has its own --help."


def _config_text(name: str) -> str:
    """Of a file, or of a preset in configs/: inside the installed package, or beside it in a checkout."""
    package, path = Path(gpucopy.__file__).parent, Path(name)
    presets = {file.stem: file for folder in (package.parent, package) for file in (folder / "configs").glob("*.yaml")}
    if not path.is_file():
        if name.removeprefix("configs/").removesuffix(".yaml") not in presets:
            raise InputError(f"there is no file {name!r}, and the presets are {', '.join(sorted(presets))}")
        path = presets[path.stem]
    try:
        return path.read_text("utf-8-sig")  # jsonargparse would use the locale's encoding
    except UnicodeDecodeError as error:
        raise InputError(f"{name} must be saved as UTF-8: {error}") from error


def _normalise(arguments: Sequence[str], parser: ArgumentParser) -> list[str]:
    """Accept the usual spellings that jsonargparse does not. Configs go first, so that options override them."""
    known = {action.dest: action.default for action in parser._actions}
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    configs, others = [], []
    while words:
        word = words.pop(0)
        name = word[2:].replace("-", "_") if word.startswith("--") else ""
        values = list(itertools.takewhile(lambda value: not value.startswith("--"), words))
        if not name or name in ("help", "print_config"):
            others.append(f"--{name}" if name else word)
        elif name.startswith("no_") and isinstance(known.get(name[3:]), bool):
            others.append(f"--{name[3:]}=false")
        elif re.split(r"[.+]", name)[0] not in known:
            _misspelt(word, name, list(known))
        elif name in ROLES and any(other.startswith(f"--{name}=") for other in others):
            raise InputError(f"{word} is given twice. To join several sources, list them after one {word}.")
        else:
            value, used = _value(name, values, known.get(name), takes_paths=name in ROLES and "run" not in known)
            del words[:used]
            if name == "config":
                configs += ["--config", _config_text(value)]
            else:
                others.append(f"--{name}={value}")
    return configs + others


def _value(name: str, words: list[str], default: Any, takes_paths: bool) -> tuple[str, int]:
    """An option's value as YAML, and how many of the following words it used."""
    if isinstance(default, bool) or name == "audit_train":
        return (words[0], 1) if words and words[0].lower() in ("true", "false") else ("true", 0)
    if not words:
        raise InputError(f"--{name.replace('_', '-')} needs a value")
    if takes_paths and len(words) > 1:  # as a shell expands a pattern
        return json.dumps(words), len(words)
    if name == "value_range" and not words[0].startswith("{"):
        used = 1 if "," in words[0].rstrip(",") else min(2, len(words))
        return f"[{', '.join(word.strip('()[],') for word in words[:used])}]", used
    return "null" if words[0] == "None" else words[0], 1


def _misspelt(word: str, name: str, known: list[str], prefix: str = "--") -> NoReturn:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {prefix}{close[0].replace('_', '-')}?" if close else "See --help."
    raise InputError(f"{word} is not {'an option' if prefix else 'a command'}. {hint}")


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    command = arguments[0] if arguments else "--help"
    if command in ("-h", "--help", "--version"):
        print(gpucopy.__version__ if command == "--version" else _overview())
        raise SystemExit(0)
    if command not in _COMMANDS:
        _misspelt(command, command, list(_COMMANDS), prefix="")
    parser = _command_parser(command)
    try:
        return command, parser.parse_args(_normalise(arguments[1:], parser)).as_dict()
    except ArgumentError as error:
        raise InputError(_reworded(str(error), parser)) from error


def _reworded(message: str, parser: ArgumentParser) -> str:
    """jsonargparse describes a wrong value by Python's types, over several lines."""
    found = re.search(r'key "(\w+)".*(?:value|Interval|float): ([^\n]*?)(?: does not conform|$)', message, re.S)
    action: Any = next((action for action in parser._actions if found and action.dest == found[1]), None)
    if not found or not action:
        return message
    return f"--{found[1].replace('_', '-')} cannot be {found[2]}. It takes {_accepted(action._typehint)}."


def _accepted(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(get_args(kind))}"
    if get_origin(kind) in (Union, UnionType):
        return ", or ".join(_accepted(each) for each in get_args(kind) if each is not NoneType)
    return _KINDS.get(get_origin(kind) or kind, str(kind))
