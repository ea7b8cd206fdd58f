"""The options of an evaluation. This module imports no torch, so that the command line starts quickly."""

import dataclasses
import difflib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args, get_origin

from gpucopy.errors import InputError

Range = tuple[float, float]
Backend = Literal["auto", "cdist", "faiss"]
Precision = Literal["auto", "float32", "float16", "bfloat16", "int16"]

ROLES = ("generated", "train", "heldout")
DEFAULT_BACKBONE = "dinov2-small"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How images are read, embedded and compared.

    Args:
        weights: A local weights file for the backbone, in place of the download.
        input_size: For your own backbone, the side, or the height and width, to resize images to.
        input_channels: 1 if your own backbone takes grey images. By default it gets 3.
        input_mean: For your own backbone, what to subtract from images in [0, 1]: one value, or one for each channel.
        input_std: For your own backbone, what to divide images by after input_mean is subtracted.
        device: "cpu", "cuda" or "cuda:N". By default CUDA where there is one.
        precision: What the backbone computes in. "auto" is the hardware's fastest 16-bit type, or else float32.
        batch_size: Images per forward pass. By default it suits the device.
        value_range: The values of black and white in float images. To give each set its own, use a mapping such as
            {generated: [-1, 1], train: [0, 1]}.
        resize: Resize the real images' shorter side to this, as in training.
        crop: Crop the real images to a centred square of this size, after any resize, as in training.
        skip_corrupt: Leave out images that cannot be decoded, and list them in the report.
        cache: Keep the features and thumbnails of image files on disk, for later runs.
        backend: How to search for nearest neighbours. Every choice gives the same answer.
        cells: The number of k-means clusters in which the C_T test compares distances.
        pca_dim: The number of principal components that the C_T test uses.
        seed: Seeds k-means and every other random choice.
        quality: Add the Fréchet distance, KID, precision, recall, density, coverage and FLD.
        audit_train: Look for duplicates inside the training set. By default that is done if it has at most 100,000
            images.
        progress: Show progress bars on a terminal or in a notebook.
        private: Make a report that shows no picture, and no name, path or caption of any image.
        run_name: The heading of the report's page. By default it is the samples' path.
    """

    weights: str | None = None
    input_size: int | tuple[int, int] | None = None
    input_channels: int | None = None
    input_mean: float | list[float] | None = None
    input_std: float | list[float] | None = None
    device: str | None = None
    precision: Precision = "auto"
    batch_size: int | None = None
    value_range: Range | dict[str, Range] = (0.0, 1.0)
    resize: int | None = None
    crop: int | None = None
    skip_corrupt: bool = False
    cache: bool = True
    backend: Backend = "auto"
    cells: int = 3
    pca_dim: int | None = 64
    seed: int = 0
    quality: bool = False
    audit_train: bool | None = None
    progress: bool = True
    private: bool = False
    run_name: str | None = None

    def __post_init__(self) -> None:
        for name in ("weights", "device"):  # a Path or a torch.device will do
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        for field in dataclasses.fields(self):
            if get_origin(field.type) is Literal:
                check_choice(field.name, getattr(self, field.name), get_args(field.type))
        for name in ("batch_size", "resize", "crop", "pca_dim"):
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name))
        check_whole("cells", self.cells)
        check_whole("seed", self.seed, minimum=0)
        for role in self.value_range if isinstance(self.value_range, dict) else ROLES:
            check_choice("a key of value_range", role, ROLES)
            self.range_of(role)

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "Settings":
        check_option_names(options)
        return cls(**options)

    def range_of(self, role: str) -> Range:
        stated = self.value_range.get(role, (0, 1)) if isinstance(self.value_range, dict) else self.value_range
        try:
            low, high = map(float, stated)
        except (TypeError, ValueError):
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise InputError(f"value_range must be a pair (low, high) with low < high, not {stated!r}")
        return low, high


def check_option_names(options: dict[str, Any], also: Iterable[str] = (*ROLES, "backbone")) -> None:
    """`also` are the caller's own arguments, which a misspelling may have meant."""
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in options.keys() - known:
        close = difflib.get_close_matches(name, [*known, *also], n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
        raise InputError(f"there is no option {name!r}. {hint}")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_whole(name: str, value: Any, minimum: int = 1) -> None:
    if not isinstance(value, Integral) or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
