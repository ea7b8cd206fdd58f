"""What the name of a checkpoint, or of an entry inside one, says: its step, and whether its weights are averaged."""

import functools
import itertools
import re

_NUMBER = r"(\d+)([kM](?![a-z]))?"  # 5000, 5k or 2M
_MULTIPLES = {"k": 1000, "M": 1_000_000}
_STEP_PATTERNS = (rf"(?:step|iter\w*?)[=_-]?{_NUMBER}", rf"epoch[=_-]?{_NUMBER}", rf"checkpoint-{_NUMBER}(?=/|$)")
_NO_STEP = re.compile(r"(?:fp|bf|float)(?:16|32)|\d+x\d+|\d+\.\d+|-v\d+")  # types, sizes, scores and versions

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")  # splits both snake_case and CamelCase
_AVERAGED = re.compile(
    r"(?<!\bno )(?<!\bnon )\b(emas?|averaged|averaging|moving average|average model|shadow params)\b"
)
# ema-pytorch and torch-ema keep the trained weights inside their own state.
_TRAINED_COPY = re.compile(r"\b(online model|collected params)\b")


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


@functools.lru_cache(maxsize=4096)
def is_averaged(name: str) -> bool:
    """
    >>> [is_averaged(name) for name in ("g_ema", "EMACallback", "schema", "non_ema", "ema.online_model")]
    [True, True, False, False, False]
    """
    words = _words(name)
    return bool(_AVERAGED.search(words)) and not _TRAINED_COPY.search(words)


def without_averaged(name: str) -> list[str]:
    """A name's other words, which say what was averaged.

    >>> without_averaged("last-EMA.ckpt")
    ['last', 'ckpt']
    """
    return _AVERAGED.sub("", _words(name)).split()


def _value(match: re.Match[str]) -> int:
    return int(match[1]) * _MULTIPLES.get(match[2], 1)


def labelled_step(name: str) -> int | None:
    """The number after "step" or "iter"; failing that, after "epoch"; failing that, the N of checkpoint-N."""
    for pattern in _STEP_PATTERNS:
        if match := re.search(pattern, name):
            return _value(match)
    return None


def numbers_in(name: str) -> list[int]:
    """Those that could be a step."""
    return [_value(match) for match in re.finditer(_NUMBER, _NO_STEP.sub("", name))]


def guess_steps(names: list[str]) -> list[int | None]:
    """In each name, the first number that is not the same in them all. Where none differs, the largest.

    >>> guess_steps(["unet256_500", "unet256_1k", "unet256_last"])
    [500, 1000, None]
    """
    numbers = [numbers_in(name) for name in names]
    columns = itertools.zip_longest(*filter(None, numbers))
    varying = next((place for place, column in enumerate(columns) if len(set(column)) > 1), None)
    if varying is None:
        return [max(own, default=None) for own in numbers]
    return [own[varying] if varying < len(own) else None for own in numbers]
