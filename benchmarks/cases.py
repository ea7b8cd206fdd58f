"""Pictures with a known answer, for benchmarks/verification.py and its small versions among the tests."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gpucopy.bench.planting import distort

WORDS = [
    "alder",
    "birch",
    "cedar",
    "delta",
    "ember",
    "fjord",
    "grove",
    "heath",
    "inlet",
    "knoll",
    "larch",
    "marsh",
    "north",
    "oasis",
    "ridge",
    "stone",
]


class Copy(NamedTuple):
    image: np.ndarray  # uint8 (h, w, 3)
    region: np.ndarray  # bool (h, w): the part that shows the source


def intersection_over_union(mask, region):
    """Of a copy's 24 × 24 mask, and the true region at any size."""
    truth = np.array(Image.fromarray(region).convert("F").resize(mask.shape, Image.Resampling.BOX)) > 127
    return (mask & truth).sum() / (mask | truth).sum()


def degrade(image, rng):
    """A colour cast, blur, noise and JPEG 70, one after the other."""
    image = (image * rng.uniform(0.85, 1.15, 3)).clip(0, 255).astype(np.uint8)
    for distortion in "blur 0.8", "noise 4", "jpeg 70":
        (image,) = distort([image], distortion, rng)
    return image


def _box(image, share, rng):
    """The rows and columns of a box somewhere in the image that covers `share` of it."""
    sides = [round(side * share**0.5) for side in image.shape[:2]]
    starts = [rng.integers(whole - side + 1) for whole, side in zip(image.shape, sides, strict=False)]
    return tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))


def _sized_like(image, model):
    return np.array(Image.fromarray(image).resize(model.shape[1::-1], Image.Resampling.BICUBIC))


def cropped(source, _other, rng, side=0.5):
    image = _sized_like(source[_box(source, side**2, rng)], source)
    mirrored = rng.random() < 0.5
    return Copy(image[:, ::-1] if mirrored else image, np.ones(image.shape[:2], bool))


def rotated(source, _other, rng):
    angle = rng.choice([15, -15, 90, -90])
    whole = Image.new("1", source.shape[1::-1], 1)
    image = Image.fromarray(source).rotate(angle, Image.Resampling.BICUBIC)
    return Copy(np.array(image), np.array(whole.rotate(angle)))


def background_kept(source, other, rng):
    image, region = source.copy(), np.ones(source.shape[:2], bool)
    box = _box(source, 0.37, rng)
    image[box], region[box] = _sized_like(other, source)[box], False
    return Copy(image, region)


def pasted(source, other, rng):
    image, region = _sized_like(other, source), np.zeros(source.shape[:2], bool)
    taken, put = _box(source, 1 / 3, rng), _box(source, 1 / 3, rng)
    image[put], region[put] = source[taken], True
    return Copy(image, region)


def watermarked(image):
    """A stock agency's look: a caption bar, and translucent lettering across the middle."""
    height, width = image.shape[:2]
    picture = Image.fromarray(image)
    draw = ImageDraw.Draw(picture, "RGBA")
    draw.rectangle((0, 0.86 * height, width, height), fill=(20, 20, 20, 255))
    draw.text((width / 2, 0.93 * height), "stock pictures 12345", "white", ImageFont.load_default(width / 11), "mm")
    for row in 0.3, 0.55:
        font = ImageFont.load_default(width / 6)
        draw.text((width / 2, row * height), "PREVIEW", (255, 255, 255, 190), font, "mm", stroke_width=width // 200)
    return np.array(picture)


def form_page(rng, side=384):
    """One printed form, filled in with other words each time."""
    page = Image.new("RGB", (side, side), "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(side / 26)
    draw.text((side / 2, side / 14), "DELIVERY RECORD", "black", ImageFont.load_default(side / 13), "mm")
    for line, label in enumerate(["Name", "Street", "Town", "Goods", "Carrier", "Depot", "Remarks", "Signed"]):
        top = side * (0.16 + 0.1 * line)
        draw.rectangle((side * 0.05, top, side * 0.95, top + side * 0.1), outline="black", width=side // 190)
        draw.text((side * 0.08, top + side * 0.05), f"{label} (in capitals):", "black", font, "lm")
        draw.text((side * 0.55, top + side * 0.05), " ".join(rng.choice(WORDS, 3)), "navy", font, "lm")
    return np.array(page)
