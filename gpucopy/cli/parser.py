"""Reads a command's options from the command line and from YAML."""

import collections
import difflib
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentError, ArgumentParser

import gpucopy
from gpucopy.cli.options import COMMANDS, Option, help_text, overview
from gpucopy.errors import InputError
from gpucopy.settings import ROLES

_NUMBER_LISTS = ("value_range", "input_size", "input_mean", "input_std")


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the value of each of its options."""
    command, *words = arguments or ["--help"]
    if command in ("-h", "--help", "--version"):
        _print_and_exit(gpucopy.__version__ if command == "--version" else overview())
    if command not in COMMANDS:
        raise InputError(f"{command} is not a command. {_hint(command, COMMANDS)}")
    if "-h" in words or "--help" in words:
        _print_and_exit(help_text(command))

    options = {option.name: option for option in COMMANDS[command].options}
    try:
        values = _build_parser(command).parse_args(_normalise(words, options)).as_dict()
    except ArgumentError as error:
        raise InputError(_reworded(str(error), options)) from error
    for option in options.values():
        if option.is_required and values[option.name] is None:
            raise InputError(f"{option.spelling} is needed. {option.help}")
    return command, values


def _print_and_exit(text: str) -> NoReturn:
    print(text)
    raise SystemExit(0)


def _build_parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"gpucopy {command}", exit_on_error=False, add_help=False)
    for option in COMMANDS[command].options:
        if option.name == "config":
            parser.add_argument("--config", action="config")
        elif option.is_positional:
            parser.add_argument(option.name, type=str, nargs="+" if option.kind == list[str] else None)
        else:
            parser.add_argument(f"--{option.name}", type=option.kind, default=option.default)
    return parser


def _normalise(arguments: Sequence[str], options: dict[str, Option]) -> list[str]:
    """Rewrite the usual spellings as jsonargparse wants them. Configs go first, so that options override them."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    configs: list[str] = []
    others: list[str] = []
    seen = set()
    while words:
        word = words.pop(0)
        name = word.removeprefix("--").replace("-", "_")
        if not word.startswith("--"):
            others.append(word)
            continue
        if name == "print_config":
            others.append(f"--{name}")
            continue
        negated = options.get(name.removeprefix("no_"))
        if name.startswith("no_") and negated and negated.is_switch:
            others.append(f"--{negated.name}=false")
            continue

        option = options.get(re.split(r"[.+]", name)[0])  # --model-args.width sets one entry of a mapping
        if option is None:
            raise InputError(f"{word} is not an option. {_hint(word, (each.spelling for each in options.values()))}")
        if name in seen and name in (*ROLES, "fail_above"):
            advice = f" To join several sources, list them after one {word}." if name in ROLES else ""
            raise InputError(f"{word} is given twice.{advice}")
        seen.add(name)

        following = list(itertools.takewhile(lambda value: not value.startswith("--"), words))
        has_positional = any(each.is_positional for each in options.values())
        value, used = _value(option, following, takes_several=name in ROLES and not has_positional)
        del words[:used]
        if name == "config":
            configs += ["--config", _config_text(value)]
        else:
            others.append(f"--{name}={value}")
    return configs + others


def _value(option: Option, words: list[str], takes_several: bool) -> tuple[str, int]:
    """An option's value as YAML, and how many of the following words it used."""
    if option.is_switch:
        is_stated = bool(words) and words[0].lower() in ("true", "false")
        return (words[0], 1) if is_stated else ("true", 0)
    if not words or not words[0].strip():  # as from a shell variable that is not set
        raise InputError(f"{option.spelling} needs a value")
    if takes_several and len(words) > 1:  # as a shell expands a pattern
        return json.dumps(words), len(words)
    if option.name in _NUMBER_LISTS:
        numeric = list(itertools.takewhile(re.compile(r"[-+\d.e,()\[\] ]+").fullmatch, words))
        numbers = re.findall(r"[-+\d.e]+", " ".join(numeric))
        if len(numbers) > 1:
            return f"[{', '.join(numbers)}]", len(numeric)
    return "null" if words[0] == "None" else words[0], 1


def _config_text(name: str) -> str:
    """Of a file, or of a preset in configs/, which lies inside the installed package or beside it in a checkout."""
    path = Path(name).expanduser()
    if not path.is_file():
        package = Path(gpucopy.__file__).parent
        files = [file for folder in (package.parent, package) for file in (folder / "configs").glob("*.yaml")]
        presets = {file.stem: file for file in files}
        if name.removeprefix("configs/").removesuffix(".yaml") not in presets:
            raise InputError(f"there is no file {name!r}, and the presets are {', '.join(sorted(presets))}")
        path = presets[path.stem]
    try:
        text = path.read_text("utf-8-sig")  # jsonargparse would use the locale's encoding
        document = yaml.compose(text)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} must be saved as UTF-8: {error}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{name} must hold options, one on each line, such as 'train: data/train'")
    _check_entries([(key.value, value.value) for key, value in document.value], name)
    return text


def _check_entries(entries: list[tuple[str, Any]], config: str) -> None:
    """YAML keeps the last of a repeated key and reads a blank as null. Either could turn a release check off."""
    for key, count in collections.Counter(str(key) for key, _ in entries).items():
        if count > 1:
            raise InputError(f"{config} sets {key} {count} times. Keep one.")
    if ("fail_above", "") in entries:
        raise InputError(f"{config} leaves fail_above blank. Give a rate from 0 to 1, or remove the line.")


def _hint(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"Did you mean {close[0]}?" if close else "See --help."


def _reworded(message: str, options: dict[str, Option]) -> str:
    """jsonargparse describes a wrong value by Python's types, over several lines."""
    found = re.search(r'key "(\w+)".*(?:value|Interval|float): ([^\n]*?)(?: does not conform|$)', message, re.DOTALL)
    if not found or found[1] not in options:
        return message
    option = options[found[1]]
    return f"{option.spelling} cannot be {found[2]}. It takes {option.accepts}."
