"""The everyday formats, read by Pillow."""

from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fssl_common.data.formats.raster import Picture, Raster, Values, check_size, raster_of, upright

# EPS and the like are left out on purpose: Pillow would start another program to read them.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
Image.init()
FORMATS = [name for name in _FORMATS if name in Image.OPEN]
SUFFIXES = frozenset(suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS)

_DEEP_COLOUR = ("RGB;16B", "RGBA;16B", "LA;16B")
_ROWS_AT_ONCE = 512
_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read(file: BinaryIO, frame: int = 0) -> Picture:
    try:
        picture = Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(
            "it does not begin like any known format, or is a rare kind of one, such as a 12-bit JPEG."
        ) from None
    if frame:
        picture.seek(frame)
    check_size(picture.height, picture.width)
    if picture.format == "PNG" and picture.tile[0][3] in _DEEP_COLOUR:  # Pillow would drop the lower 8 bits.
        import imagecodecs

        file.seek(0)
        return raster_of(upright(imagecodecs.png_decode(file.read()), _orientation(picture)))
    if picture.format == "JPEG2000" and picture.mode in ("RGB", "RGBA"):  # Pillow does not tell its depth.
        import imagecodecs

        file.seek(0)
        if (values := imagecodecs.jpeg2k_decode(file.read())).dtype != np.uint8:
            return raster_of(values)
    picture.load()
    orientation = _orientation(picture)
    if picture.mode.startswith(("I", "F")):
        return Raster(upright(_values(picture), orientation))
    return picture.transpose(_TURNS[orientation]) if orientation in _TURNS else picture


def _orientation(picture: Image.Image) -> int:
    try:
        return int(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # However odd the EXIF block is, the pixels are sound.
        return 1


def _values(picture: Image.Image) -> Values:
    """In strips, since Pillow makes two passing copies of what it hands over."""
    values = np.empty(picture.size[::-1], np.asarray(picture.crop((0, 0, 1, 1))).dtype)
    for top in range(0, picture.height, _ROWS_AT_ONCE):
        bottom = min(top + _ROWS_AT_ONCE, picture.height)
        values[top:bottom] = np.asarray(picture.crop((0, top, picture.width, bottom)))
    return values
