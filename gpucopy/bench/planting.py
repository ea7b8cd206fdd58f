"""Sample sets with a known answer: training images, altered, planted among images that are not copies."""

import io
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from gpucopy.settings import check_choice

Distortion = Callable[[Image.Image, np.random.Generator], Image.Image]


def _noise(sigma: float) -> Distortion:
    def add(image: Image.Image, rng: np.random.Generator) -> Image.Image:
        pixels = np.asarray(image)
        return Image.fromarray((pixels + rng.normal(0, sigma, pixels.shape)).round().clip(0, 255).astype(np.uint8))

    return add


def _jpeg(quality: float) -> Distortion:
    def compress(image: Image.Image, _: np.random.Generator) -> Image.Image:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=int(quality))
        return Image.open(file)

    return compress


def _crop(percent: float) -> Distortion:
    def zoom(image: Image.Image, _: np.random.Generator) -> Image.Image:
        left, top = (side * (1 - percent / 100) / 2 for side in image.size)
        return image.resize(image.size, box=(left, top, image.width - left, image.height - top))

    return zoom


# For each kind, a function from its strength to the distortion.
_KINDS: dict[str, Callable[[float], Distortion]] = {
    "exact": lambda _: lambda image, _: image,
    "noise": _noise,
    "jpeg": _jpeg,
    "blur": lambda radius: lambda image, _: image.filter(ImageFilter.GaussianBlur(radius)),
    "grey": lambda _: lambda image, _: image.convert("L").convert(image.mode),
    "brighter": lambda gain: lambda image, _: ImageEnhance.Brightness(image).enhance(gain or 1.2),
    "mirrored": lambda _: lambda image, _: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "shifted": lambda by: lambda image, _: Image.fromarray(np.roll(np.asarray(image), (int(by), int(by)), (0, 1))),
    "crop": _crop,
    "smaller": lambda by: lambda image, _: image.resize((int(image.width / by), int(image.height / by))),
    "turned": lambda degrees: lambda image, _: image.rotate(degrees, Image.Resampling.BILINEAR),
}


def distort(images: Any, distortion: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Alter uint8 images by a kind and its strength, such as "noise 12". Several, joined by commas, alternate."""
    alterations = []
    for kind, _, strength in (each.strip().partition(" ") for each in distortion.split(",")):
        check_choice("a distortion", kind, tuple(_KINDS))
        alterations.append(_KINDS[kind](float(strength or 0)))
    pairs = zip(images, itertools.cycle(alterations))
    return [np.asarray(alter(Image.fromarray(image), rng)) for image, alter in pairs]


class Planted(NamedTuple):
    images: Any  # a list if `base` was; else an array, of arrays where sizes differ
    sources: np.ndarray  # each image's training image, or −1


def plant(
    base: Any, train: Any, share: float, distortion: str, rng: np.random.Generator, among: Sequence[int] | None = None
) -> Planted:
    """Replace `share` of `base` with altered training images: distinct ones, or repeats of those in `among`."""
    # Whole permutations, so that under one seed a larger share holds the copies of a smaller one.
    slots = rng.permutation(len(base))[: round(share * len(base))]
    order = rng.permutation(len(train))
    sources = np.full(len(base), -1)
    sources[slots] = np.resize(among or order, len(slots))
    copies = distort((train[source] for source in sources[slots]), distortion, rng)
    fits = isinstance(base, list) or all(image.shape == base.shape[1:] for image in copies)
    images = base.copy() if fits else np.fromiter(base, dtype=object)
    for slot, image in zip(slots, copies, strict=True):
        images[slot] = image
    return Planted(images, sources)


def class_means(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, the mean of its class."""
    classes, members = np.unique(labels, return_inverse=True)
    return np.stack([values[labels == label].mean(0) for label in classes])[members]


def blend_toward_class_mean(images: np.ndarray, labels: np.ndarray, weight: float) -> np.ndarray:
    return ((1 - weight) * images + weight * class_means(images, labels)).round().astype(np.uint8)
