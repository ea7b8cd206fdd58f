"""Chooses among the sets of weights in a checkpoint, loads them into a model, and says which it chose."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from gpucopy.checkpoints.averages import (
    AverageMatcher,
    Entries,
    Match,
    averaged_groups,
    below,
    flatten,
    merge_matches,
    plain_key,
)
from gpucopy.checkpoints.names import is_averaged
from gpucopy.checkpoints.options import ModelOptions
from gpucopy.errors import InputError

# Where several entries fit the model equally well, the first of these holds the trained weights.
USUAL_ENTRIES = ("current_model_state", "state_dict", "model_state_dict", "model", "net", "module")


class KeysError(InputError):
    """The checkpoint's keys are not the model's."""


def load_weights(model: nn.Module, saved: Mapping[str, Any], options: ModelOptions) -> str:
    """Returns a few words that say which weights were loaded."""
    saved = {name: value for name, value in saved.items() if name != "hyper_parameters"}
    if options.state_key:
        return _load_named(model, flatten(saved), options.state_key, options.ema)
    if "current_model_state" in saved:  # Lightning's WeightAveraging puts the average in the usual place
        saved["state_dict (WeightAveraging)"] = saved.pop("state_dict")
    return _load(model, flatten(saved), options.ema)


def _load_named(model: nn.Module, entries: Entries, state_key: str, ema: bool) -> str:
    """Load the entry that --state-key names."""
    path = state_key if below(entries, state_key) else state_key.replace("/", ".")
    named = below(entries, path)
    if not named:
        top_level = dict.fromkeys(name.partition(".")[0] for name in entries)
        raise InputError(f"it has no entry {state_key!r} that holds weights; it has {first_few(top_level)}")
    try:
        return f"{state_key}, {_load(model, named, ema)}".removesuffix(", as saved")
    except KeysError:
        # An average of only the parameters, or of a submodule, needs the trained weights for the rest.
        matches = AverageMatcher(model).match(path, named)
        if not matches:
            raise
    _load_trained(model, entries)
    _overwrite(model, entries, merge_matches(matches, entries))
    return state_key


def _match_averages(model: nn.Module, entries: Entries) -> dict[str, dict[str, Match] | None]:
    """For each group of averaged entries, by its path: the sets of weights in it, or None if it fits nothing."""
    groups = averaged_groups(entries)
    if not groups:
        return {}
    matcher = AverageMatcher(model)
    return {path: matcher.match(path, group) for path, group in groups.items()}


def _load(model: nn.Module, entries: Entries, ema: bool) -> str:
    """Load averaged weights that cover the whole model. Otherwise load the trained ones, and any average over them."""
    results = _match_averages(model, entries)
    matches = {path: match for result in results.values() for path, match in (result or {}).items()}
    averaged = merge_matches(matches, entries) if ema else {}
    if averaged and averaged.keys() >= model.state_dict().keys():
        _overwrite(model, entries, averaged)
        return f"averaged: {', '.join(matches)}"

    prefix, own_keys = _load_trained(model, entries)
    # What the model itself has under such a name, as for a VQ-VAE's codebook, has just been loaded as it was saved.
    own_groups = averaged_groups(dict.fromkeys(own_keys))
    unmatched = [path for path, result in results.items() if result is None and path not in own_groups]
    if ema and unmatched:
        raise InputError(
            f"its averaged weights in {first_few(unmatched)} cannot be matched to the model. Name the right entry with "
            "--state-key, or audit the trained weights with --ema false."
        )
    if averaged:
        _overwrite(model, entries, averaged)
        is_partial = any(key not in averaged and not is_averaged(key) for key, _ in model.named_parameters())
        return f"averaged: {', '.join(matches)}" + ("; trained for the rest" if is_partial else "")

    # A model that holds its own average may sample from it, so that must get the trained weights too.
    pairs = [(key, path) for match in matches.values() for key, path in match.items() if path in own_keys]
    trained = model.state_dict()
    model.load_state_dict({own_keys[path]: trained[key] for key, path in pairs}, strict=False)
    where = prefix.rstrip(".")
    if matches or unmatched:
        return f"trained: {where}" if where else "trained"
    return f"as saved: {where}" if where else "as saved"


def _overwrite(model: nn.Module, entries: Entries, match: Match) -> None:
    model.load_state_dict({key: entries[path] for key, path in match.items()}, strict=False)


def _load_trained(model: nn.Module, entries: Entries) -> tuple[str, dict[str, str]]:
    """Returns the prefix of the entries that were loaded, and the model's key for each of them by its path."""
    keys = {plain_key(key): key for key in model.state_dict()}
    prefix = _trained_prefix(entries, keys)
    found = [path.removeprefix(prefix) for path in entries if path.startswith(prefix)]
    missing = sorted(keys.keys() - set(found))
    unexpected = sorted(name for name in found if name not in keys and not _is_beside_weights(name))

    is_strict = getattr(model, "strict_loading", True)
    if len(missing) == len(keys) > 0 or (is_strict and (missing or unexpected)):
        hint = " It seems to hold only averaged weights." if found and all(map(is_averaged, found)) else ""
        raise KeysError(
            f"its keys do not match the model's. Missing: {first_few(missing)}. "
            f"Unexpected: {first_few(unexpected)}.{hint}"
        )
    own_keys = {prefix + name: keys[name] for name in found if name in keys}
    _overwrite(model, entries, {key: path for path, key in own_keys.items()})
    return prefix, own_keys


def _is_beside_weights(name: str) -> bool:
    return is_averaged(name) or name.startswith("custom_checkpoint_")


def _trained_prefix(entries: Entries, keys: Mapping[str, str]) -> str:
    """The prefix, such as "state_dict." or "model.module.", under which most of the model's keys stand."""
    counts: collections.Counter[str] = collections.Counter()
    for path in entries:
        starts = [0, *(place + 1 for place, character in enumerate(path) if character == ".")]
        counts.update(path[:start] for start in starts if path[start:] in keys and not is_averaged(path[:start]))
    most = max(counts.values(), default=0)
    best = [prefix for prefix, count in counts.items() if count == most]
    for usual in USUAL_ENTRIES:
        inside = [prefix for prefix in best if prefix.startswith(f"{usual}.")]
        if inside:
            best = inside
            break
    if len(best) > 1:
        names = first_few(prefix.rstrip(".") for prefix in best)
        raise InputError(f"it holds several sets of weights that fit the model: {names}. Choose one with --state-key.")
    return best[0] if best else ""


def first_few(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    every = list(names)
    more = f" and {len(every) - 4} more" if len(every) > 4 else ""
    return ", ".join(every[:4]) + more if every else "none"
