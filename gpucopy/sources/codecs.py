"""Decodes one image file, or one of Pillow's pictures, to an array of its own bit depth."""

import contextlib
import io

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, TiffImageFile

from gpucopy.sources.values import check_size

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
_JPEG_FORMATS = ("JPEG", "MPO")  # MPO is a camera's JPEG with previews
_PNG_BIT_DEPTH = 24  # its offset in the file
_PNG_ORIENTATION_CHUNKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_JPEG_END = b"\xff\xd9"


def decode_file(content: bytes) -> list[np.ndarray]:
    """The image (h, w, channels) upright, and then as it is stored, if its EXIF orientation makes the two differ."""
    try:
        picture = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.UnidentifiedImageError:
        raise OSError(f"it is not an image in any of the formats {', '.join(FORMATS)}") from None
    with picture:
        check_size(picture.height, picture.width, "it")
        if picture.format not in _JPEG_FORMATS and getattr(picture, "is_animated", False):
            raise OSError("it holds several frames; save each as a file")
        if _is_plain_png(picture, content):
            with contextlib.suppress(imagecodecs.SpngError):  # Pillow is more lenient, and has the last word
                return [imagecodecs.spng_decode(content)]
        stored = _stored_pixels(picture, content)
        if picture.getexif().get(ExifTags.Base.Orientation) not in range(2, 9):
            return [stored]
        return [pixels_of(ImageOps.exif_transpose(picture)), stored]


def _is_plain_png(picture: ImageFile.ImageFile, content: bytes) -> bool:
    """8-bit RGB with no orientation. Pillow's copies add a quarter to its time, and asking it for EXIF decodes it."""
    is_rgb = picture.format == "PNG" and picture.mode == "RGB" and not picture.has_transparency_data
    return is_rgb and content[_PNG_BIT_DEPTH] == 8 and not any(name in content for name in _PNG_ORIENTATION_CHUNKS)


def _stored_pixels(picture: ImageFile.ImageFile, content: bytes) -> np.ndarray:
    # The same pixels as Pillow's, without its copies. Only Pillow notices that a file is cut short.
    if picture.format in _JPEG_FORMATS and picture.mode == "RGB" and content.endswith(_JPEG_END):
        return imagecodecs.jpeg8_decode(content)
    # Pillow keeps only the high byte of 16-bit colour, which leaves a 12-bit scan 16 levels.
    if picture.mode == "RGB" and not picture.has_transparency_data:
        if picture.format == "PNG" and content[_PNG_BIT_DEPTH] == 16:
            return imagecodecs.png_decode(content)
        if isinstance(picture, TiffImageFile) and 16 in picture.tag_v2[BITSPERSAMPLE]:
            pixels = imagecodecs.tiff_decode(content)
            is_planar = picture.tag_v2.get(PLANAR_CONFIGURATION) == 2
            return (np.moveaxis(pixels, 0, 2) if is_planar else pixels)[..., :3]
    return pixels_of(picture)


def pixels_of(picture: Image.Image) -> np.ndarray:
    """(h, w, channels): RGB or RGBA in uint8, or grey in uint16 or float32."""
    if picture.mode == "F":
        return np.array(picture)[..., None]
    if picture.mode.startswith("I"):  # Pillow's own conversion would clip these to white
        grey = np.asarray(picture)
        if grey.min() < 0 or grey.max() > 65535:
            raise OSError(f"it has pixel values from {grey.min()} to {grey.max()}, outside 0 to 65535")
        return grey.astype(np.uint16)[..., None]
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    return np.array(picture if picture.mode == mode else picture.convert(mode))
