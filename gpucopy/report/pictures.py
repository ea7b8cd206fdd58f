"""The pictures on a page, as data URIs."""

import io
from collections.abc import Iterable

from PIL import Image

from gpucopy.embedding.details import are_large
from gpucopy.embedding.embedded import Embedded
from gpucopy.report.page import data_uri

LARGEST_SIDE = 320
LOSSLESS_SIDE = 64
BUDGET = 9_000_000  # bytes of pictures on one page

Key = tuple[str, int]  # a role, and a position in it


def encode_pictures(images: dict[str, Embedded], wanted: Iterable[Key]) -> dict[Key, str]:
    """`wanted` lists a picture each time that the page shows it. They shrink until they fit the budget."""
    shown = [key for key in wanted if key[0] in images and images[key[0]].thumbnails is not None]
    # In order, since a compressed archive can only be read forward.
    pictures = {(role, position): _picture(images[role], position) for role, position in sorted(set(shown))}
    side = LARGEST_SIDE
    while True:
        encoded = {key: _encode(picture, side) for key, picture in pictures.items()}
        if sum(len(encoded[key]) for key in shown) <= BUDGET:
            return encoded
        side = side * 3 // 4


def _picture(images: Embedded, position: int) -> Image.Image:
    pixels = images.picture(position)
    assert pixels is not None
    picture = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
    picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return _with_detail(picture, images, position) if picture.size == (32, 32) else picture


def _with_detail(thumbnail: Image.Image, images: Embedded, position: int) -> Image.Image:
    """Without its original, a large image is rebuilt from its kept luminance and its thumbnail's colours."""
    details = images.details
    row = position if images.positions is None else images.positions.index(position)
    if details is None or details.luminance is None or not are_large(details.sizes[row : row + 1]):
        return thumbnail
    detail_row = int(are_large(details.sizes[:row]).sum())
    luminance = Image.fromarray(details.luminance[detail_row].cpu().numpy())
    _, *chroma = thumbnail.resize(luminance.size).convert("YCbCr").split()
    height, width = details.sizes[row].tolist()
    size = [max(1, round(2 * luminance.width * side / max(height, width))) for side in (width, height)]
    return Image.merge("YCbCr", [luminance, *chroma]).convert("RGB").resize((size[0], size[1]))


def _encode(picture: Image.Image, side: int) -> str:
    shrunk, file = picture.copy(), io.BytesIO()
    shrunk.thumbnail((side, side))
    kind = "png" if max(shrunk.size) <= LOSSLESS_SIDE else "jpeg"
    shrunk.save(file, kind, quality=82)
    return data_uri(kind, file)
