"""Arrays of any layout and type of number become uint8 batches in NCHW order."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpucopy.errors import InputError
from gpucopy.settings import Range

MAX_PIXELS = 80_000_000
RANGE_SLACK = 1e-3  # of the range: room for rounding, and a quarter of a grey level
CHANNELS = (1, 3, 4)
WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))  # of the bit depths that 16-bit files hold
WHITE, BLACK = 255, 0


@dataclass(frozen=True)
class Reading:
    """How one source's pixels are to be understood."""

    role: str = "images"
    value_range: Range = (0.0, 1.0)
    resize: int | None = None
    crop: int | None = None
    skip_corrupt: bool = False
    white_level: int = WHITE_LEVELS[-1]  # of 16-bit images; a `Reader` finds it for its source

    @property
    def states_white_level(self) -> bool:
        """Whether `value_range` is so wide that it is meant for 16-bit images too."""
        return self.value_range[1] >= WHITE_LEVELS[1]

    def range_of(self, dtype: torch.dtype) -> Range:
        """The values of black and white."""
        if dtype.is_floating_point:
            return self.value_range
        if dtype == torch.uint16:
            return self.value_range if self.states_white_level else (0, self.white_level)
        return (0, 1) if dtype == torch.bool else (0, 255)


class BitDepthError(InputError):
    """A 16-bit image is brighter than the white level that its set was being read with."""

    white_level: int  # the lowest that holds the image


def check_size(height: int, width: int, what: str) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise InputError(f"{what} declares {width} × {height} pixels; an image may have 1 to {MAX_PIXELS:,}")


def channels_first(batch: Tensor, role: str) -> Tensor:
    """(n, h, w), NHWC or NCHW as NCHW. Features, (n, d), pass unchanged."""
    shape = tuple(batch.shape)
    if batch.ndim == 2:
        return batch
    if batch.ndim == 3:
        if shape[2] == 3:
            raise InputError(f"{role} has shape {shape}, which looks like a single image; give a batch of them")
        batch = batch[:, None]
    elif batch.ndim != 4 or (shape[1] in CHANNELS) == (shape[3] in CHANNELS):
        raise InputError(
            f"{role} has shape {shape}. Images must be (n, h, w), or NCHW or NHWC with 1, 3 or 4 channels on "
            "just one of those axes; features must be (n, d)."
        )
    elif shape[3] in CHANNELS:
        batch = batch.permute(0, 3, 1, 2)
    check_size(batch.shape[2], batch.shape[3], role)
    return batch


def to_uint8(batch: Tensor, reading: Reading) -> Tensor:
    """NCHW with 1, 3 or 4 channels as uint8 RGB. Transparent parts become white."""
    return to_rgb(quantise(batch, reading))


def quantise(batch: Tensor, reading: Reading) -> Tensor:
    """Round to uint8, as saving to an 8-bit file would."""
    if batch.dtype == torch.uint8:
        return batch
    values = batch.float()
    check_within(float(values.amin()), float(values.amax()), batch.dtype, reading)
    black, white = reading.range_of(batch.dtype)
    scaled = (values - black) * (255 / (white - black))
    return scaled.round_().clamp_(0, 255).to(torch.uint8)


def to_rgb(batch: Tensor, background: int = WHITE) -> Tensor:
    """uint8 grey, RGB or RGBA as RGB (n, 3, h, w). What is transparent shows the grey level `background`."""
    if batch.shape[1] == 4:
        colour, opacity = batch[:, :3].float(), batch[:, 3:] / 255
        return (background + (colour - background) * opacity).round_().to(torch.uint8)
    return batch if batch.shape[1] == 3 else batch.expand(-1, 3, -1, -1)


def white_level_for(brightest: float) -> int:
    return next(level for level in WHITE_LEVELS if brightest <= level)


def check_within(least: float, most: float, dtype: torch.dtype, reading: Reading) -> None:
    """Refuse pixel values from `least` to `most` if they do not lie between black and white."""
    if not (math.isfinite(least) and math.isfinite(most)):
        raise InputError(f"{reading.role} has NaN or infinite pixel values")
    black, white = reading.range_of(dtype)
    if dtype == torch.uint16 and not reading.states_white_level and most > white:
        error = BitDepthError(
            f"{reading.role} has a 16-bit image with values up to {most:.0f}, though its first images stay below "
            f"{white + 1}. State black and white, such as value_range=(0, {white_level_for(most)})."
        )
        error.white_level = white_level_for(most)
        raise error

    slack = RANGE_SLACK * (white - black)
    if black - slack <= least and most <= white + slack:
        return
    found = f"{reading.role} has pixel values from {least:.4g} to {most:.4g}"
    if dtype.is_floating_point or dtype == torch.uint16:
        raise InputError(
            f"{found}, outside value_range ({black:g}, {white:g}). State the true range, such as [-1, 1], and clamp "
            "a sampler's overshoot."
        )
    raise InputError(f"{found}, outside {black} to {white}. Give images of more than 8 bits as uint16.")


def check_fills(least: float, most: float, reading: Reading) -> None:
    """Refuse floats that fit the stated range but plainly belong to another."""
    black, white = reading.value_range
    if not -1 <= least < most <= 1:
        return
    is_black_at_zero = black <= -0.5 and 0 <= least < 0.02  # [0, 1] given as [-1, 1]
    is_white_at_one = white >= 100  # [0, 1] given as [0, 255]
    if is_black_at_zero or is_white_at_one:
        raise InputError(
            f"{reading.role} has pixel values from {least:.4g} to {most:.4g}, which contradicts value_range "
            f"({black:g}, {white:g}). Each role can have its own: "
            "value_range={'generated': [-1, 1], 'train': [0, 1]}"
        )
