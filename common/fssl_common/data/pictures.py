"""One picture, from a file to the pixels that a person sees."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fssl_common.errors import DataError

# EPS and the like are left out on purpose: Pillow would start another program to read them.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
Image.init()
FORMATS = [name for name in _FORMATS if name in Image.OPEN]
SUFFIXES = frozenset(suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS)


def open_picture(path: Path) -> Image.Image:
    """Decoded, and turned as its EXIF tag says."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as picture:
            picture.load()
            return ImageOps.exif_transpose(picture)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} cannot be read as a picture: {error}") from error


def to_eight_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit and float values at 255, which turns such pictures white."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.nan_to_num(np.asarray(picture, dtype=np.float64))
    low, high = 0.0, 1.0 if picture.mode == "F" else 65535.0
    if values.min() < low or values.max() > high:
        low, high = min(values.min(), 0), max(values.max(), 1)
    return Image.fromarray(((values - low) * 255 / (high - low)).round().astype(np.uint8))


def to_pixels(picture: Image.Image, size: int) -> NDArray[np.uint8]:
    """RGB (3, size, size). What is transparent turns white, as on a page."""
    picture = to_eight_bits(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    resized = picture.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)
    return np.array(resized).transpose(2, 0, 1)
