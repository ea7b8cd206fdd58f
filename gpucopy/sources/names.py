"""Tells the images in a folder or archive from captions, masks and what tools leave behind."""

import collections
import itertools
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

# Kinds that cannot be decoded are listed too, so that they give an error and are not passed over.
_READABLE = "png jpg jpeg jpe jfif webp bmp tif tiff gif ppm pgm pbm pnm avif jp2 j2k"
_UNREADABLE = "heic heif jxl dcm exr hdr tga psd dng cr2 cr3 nef arw"
IMAGE_SUFFIXES = tuple(f".{suffix}" for suffix in f"{_READABLE} {_UNREADABLE}".split())
TEXT_SUFFIXES = (".txt", ".caption", ".cls", ".json", ".jsonl", ".csv", ".tsv", ".xml", ".md", ".yaml", ".yml")

# The first bytes of an image, for files whose suffix does not tell.
SIGNATURE_BYTES = 132
_SIGNATURES = {
    ".png": rb"\x89PNG\r\n",
    ".jpg": rb"\xff\xd8\xff",
    ".webp": rb"RIFF.{4}WEBP",
    ".bmp": rb"BM.{4}\0{4}",
    ".tif": rb"II\*\0|MM\0\*",
    ".gif": rb"GIF8[79]a",
    ".ppm": rb"P[4-6]\s+(#|\d+\s+\d)",
    ".avif": rb".{4}ftypavif",
    ".jp2": rb".{4}jP  |\xff\x4f\xff\x51",
    ".heic": rb".{4}ftyp(heic|mif1)",
    ".dcm": rb".{128}DICM",
}

# Folders that tools make, which hold no images, or second copies of their neighbours.
_TOOL_FOLDER = re.compile(r"__MACOSX|lost\+found|@eaDir|\.(ipynb_checkpoints|git|cache|thumbnails|venv|Trash.*)")
# WebDataset's way of naming a second image of a sample: 0001.seg.png belongs to 0001.jpg.
_MASK = re.compile(r"(.+)\.(seg|segmentation|mask|masks|alpha|depth|label|labels)\.[^./]+", re.IGNORECASE)
_DIGITS = re.compile(r"[0-9]+")


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts 2.png before 10.png."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name), name


def is_tool_folder(folder_name: str) -> bool:
    return _TOOL_FOLDER.fullmatch(folder_name) is not None


def is_hidden(name: str) -> bool:
    return name.startswith(".") and name not in (".", "..")


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def suffix_by_content(start: bytes) -> str | None:
    """The usual suffix of a file that starts with these bytes, if it is an image."""
    return next((suffix for suffix, pattern in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)


def is_image(name: str, read_start: Callable[[str], bytes]) -> bool:
    """By its suffix or, where that does not tell, by its first bytes, which `read_start(name)` gives."""
    file = name.rpartition("/")[2]
    if has_image_suffix(file):
        return not file.startswith("._")  # macOS's attributes of the file with the rest of the name
    if is_hidden(file) or file.lower().endswith(TEXT_SUFFIXES):
        return False
    return suffix_by_content(read_start(name)) is not None


def without_hidden(names: Iterable[str], where: object) -> list[str]:
    """Leave out the files in hidden folders. Say so if they are images, unless a known tool made the folders."""
    visible: list[str] = []
    hidden_images: list[str] = []
    for folder, group in itertools.groupby(names, key=lambda name: name.rpartition("/")[0]):
        steps, files = folder.split("/"), list(group)
        if any(map(is_tool_folder, steps)):
            continue
        if any(map(is_hidden, steps)):
            hidden_images += filter(has_image_suffix, files)
        else:
            visible += files
    if hidden_images:
        warnings.warn(
            f"{len(hidden_images):,} images of {where} are left out, as they lie in hidden folders, such as "
            f"{hidden_images[0]}",
            stacklevel=2,
        )
    return visible


def without_masks(images: list[str]) -> list[str]:
    """Leave out each mask whose own image is there."""
    stems = {_stem(name) for name in images}
    return [name for name in images if not ((mask := _MASK.fullmatch(name)) and mask[1] in stems)]


def side_files(images: list[str], names: Iterable[str]) -> dict[str, list[str]]:
    """Which of `names` belong to each image: 1.txt, 1.png.json and 1.seg.png to 1.png."""
    by_stem = collections.defaultdict(list)
    for name in set(names) - set(images):
        if mask := _MASK.fullmatch(name):
            by_stem[mask[1]].append(name)
        elif not has_image_suffix(name):
            by_stem[_stem(name)].append(name)
    return {image: sorted({*by_stem.get(_stem(image), ()), *by_stem.get(image, ())}) for image in images}


def _stem(name: str) -> str:
    """Without its last suffix."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and "/" not in suffix else name


def safe_relative(name: str) -> PurePosixPath:
    """An archive member's name without the parts that would lead out of a folder."""
    parts = PurePosixPath(name.replace("\\", "/")).parts
    return PurePosixPath(*(part.replace(":", "_") for part in parts if part.strip("/") not in ("", "..")))
