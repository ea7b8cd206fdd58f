"""Finds a checkpoint's averaged (EMA) weights, and works out which of the model's tensors each one stands for.

Trainers keep them under the model's own key names, under those names with the dots removed (latent-diffusion's
LitEma), or in a list in the parameters' order (torch-ema, diffusers). They may cover only one submodule.
"""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from gpucopy.checkpoints.names import is_averaged, without_averaged
from gpucopy.errors import InputError

Entries = dict[str, Any]  # a checkpoint's tensors by their dotted paths, such as "state_dict.net.0.weight"
Match = dict[str, str]  # for a key of the model's state dict, the path of the entry that it gets


def plain_key(key: str) -> str:
    """Without the part that torch.compile adds."""
    return key.replace("_orig_mod.", "")


def flatten(saved: Any, prefix: str = "") -> Entries:
    if hasattr(saved, "state_dict") and not isinstance(saved, type | Mapping):  # a pickled module or EMA
        saved = saved.state_dict()
    if isinstance(saved, list | tuple):
        saved = dict(enumerate(saved))
    if not isinstance(saved, Mapping):
        return {}
    entries = {}
    for key, value in saved.items():
        path = prefix + plain_key(str(key))
        if isinstance(value, Tensor) or path.endswith("_extra_state"):
            entries[path] = value
        else:
            entries |= flatten(value, f"{path}.")
    return entries


def below(entries: Entries, path: str) -> Entries:
    """The entries inside `path`, by the rest of their paths."""
    return {name.removeprefix(f"{path}."): value for name, value in entries.items() if name.startswith(f"{path}.")}


def averaged_groups(entries: Entries) -> dict[str, Entries]:
    """The averaged entries, grouped by their paths up to the first part whose name says that they are averaged."""
    groups: dict[str, Entries] = collections.defaultdict(dict)
    for path, value in entries.items():
        if is_averaged(path):
            parts = path.split(".")
            depth = next(depth for depth in range(1, len(parts) + 1) if is_averaged(".".join(parts[:depth])))
            groups[".".join(parts[:depth])][".".join(parts[depth:])] = value
    return groups


def holds_averages(saved: Any) -> bool:
    return any(map(is_averaged, flatten(saved)))


class _Target(NamedTuple):
    """The model or one of its submodules, as something that may have been averaged."""

    name: str
    keys: dict[str, str]  # the model's keys, by the names that an average of this module may use
    trainable: set[str]
    orders: list[list[str]]  # the orders in which a list may hold its tensors


class AverageMatcher:
    def __init__(self, model: nn.Module) -> None:
        self._state = model.state_dict()
        # An average's own numbers, such as its decay, are told from weights by name.
        scalars = [key for key, parameter in model.named_parameters() if parameter.numel() == 1]
        self._scalar_names = tuple(key.rpartition(".")[2] for key in scalars)
        self._targets = []
        for name, module in model.named_modules():
            is_inner_layer = "." in name and not any(module.children())  # too easily matched by chance
            if not is_averaged(name) and not is_inner_layer:
                self._targets.append(_as_target(name, module))

    def match(self, path: str, group: Entries) -> dict[str, Match] | None:
        """A match for each set of weights inside `group`, by the set's path. None if some weights fit nowhere."""
        if not any(self._is_weight(name or path, value) for name, value in group.items()):
            return {}
        if match := self._match_whole(path, group):
            return {path: match}

        matches: dict[str, Match] = {}
        for child, members in _children(group).items():
            inner = self.match(f"{path}.{child}", members) if child else None
            if inner is None:
                return None
            matches |= inner
        return matches

    def _is_weight(self, name: str, value: Any) -> bool:
        return isinstance(value, Tensor) and (value.numel() > 1 or name.endswith(self._scalar_names))

    def _match_whole(self, path: str, group: Entries) -> Match | None:
        """Where several submodules fit, the path must name one, as "g_ema" names "g"."""
        fits = {target.name: self._by_name(group, target) or self._by_order(group, target) for target in self._targets}
        found = {name: match for name, match in fits.items() if match}
        if len({frozenset(match) for match in found.values()}) > 1:
            path_words = set(without_averaged(path))
            found = {name: match for name, match in found.items() if set(without_averaged(name)) <= path_words}
        if len({frozenset(match) for match in found.values()}) != 1:
            return None
        return {key: f"{path}.{name}" for key, name in next(iter(found.values())).items()}

    def _by_name(self, group: Entries, target: _Target) -> Match | None:
        match = {}
        for name, value in group.items():
            if name in target.keys and self._fits(target.keys[name], value):
                match[target.keys[name]] = name
            elif self._is_weight(name, value):
                return None
        return match if target.trainable <= match.keys() else None

    def _by_order(self, group: Entries, target: _Target) -> Match | None:
        for keys in target.orders:
            if len(keys) != len(group):
                continue
            match = {key: str(place) for place, key in enumerate(keys)}
            if all(name in group and self._fits(key, group[name]) for key, name in match.items()):
                return match
        return None

    def _fits(self, key: str, value: Any) -> bool:
        return getattr(self._state.get(key), "shape", None) == getattr(value, "shape", None)


def _as_target(name: str, module: nn.Module) -> _Target:
    prefix = f"{name}." if name else ""
    keys = {plain_key(key): prefix + key for key in module.state_dict()}
    keys_without_dots = {own.replace(".", ""): key for own, key in keys.items()}
    parameters = {prefix + own: parameter for own, parameter in module.named_parameters()}
    trainable = [key for key, parameter in parameters.items() if parameter.requires_grad]
    return _Target(name, keys_without_dots | keys, set(trainable), [trainable, list(parameters), list(keys.values())])


def _children(group: Entries) -> dict[str, Entries]:
    children: dict[str, Entries] = collections.defaultdict(dict)
    for name, value in group.items():
        child, _, rest = name.partition(".")
        children[child][rest] = value
    return children


def merge_matches(matches: dict[str, Match], entries: Entries) -> Match:
    """One match of several. Two sets may cover the same tensor only if they agree on it."""
    merged: Match = {}
    for match in matches.values():
        for key, path in match.items():
            earlier = merged.setdefault(key, path)
            if earlier != path and not entries[earlier].equal(entries[path]):
                raise InputError(f"it holds several averages: {', '.join(matches)}. Choose one with --state-key.")
    return merged
