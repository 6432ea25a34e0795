"""One picture, from what its file holds to the pixels that a person sees."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fssl_common.data.formats import read_picture
from fssl_common.data.formats.raster import Picture, Raster, Values
from fssl_common.data.scale import SIXTEEN_BITS, Window, scale_of

_VALUES_AT_ONCE = 1 << 20
_NEARLY_WHITE = 250


def open_picture(path: Path) -> Picture:
    """Decoded, and turned as its EXIF tag says."""
    return read_picture(str(path))


def needs_scale(picture: Picture) -> bool:
    """Whether neither its depth nor its file says which values are black and white."""
    return isinstance(picture, Raster) and picture.deep and picture.display is None


def to_eight_bits(picture: Picture, window: Window | None = None) -> Image.Image:
    """Without a window, a deep picture is shown as its file says, or else as a data set of one."""
    if not isinstance(picture, Raster):
        return picture
    if window is None and needs_scale(picture):
        scale = scale_of([picture])
        window = scale.window if scale else SIXTEEN_BITS
    levels = np.empty(picture.values.shape, np.uint8)
    rows = max(1, _VALUES_AT_ONCE // levels[0].size)  # In strips, as floats take eight times the room.
    for top in range(0, len(levels), rows):
        levels[top : top + rows] = _levels(picture, picture.values[top : top + rows], window)
    image = Image.fromarray(levels)
    if picture.alpha is not None:
        image.putalpha(Image.fromarray(_opacity(picture.alpha)))
    return image


def to_pixels(picture: Picture, size: int, window: Window | None = None) -> NDArray[np.uint8]:
    """RGB (3, size, size)."""
    image = to_eight_bits(picture, window)
    if image.has_transparency_data:
        image = _on_a_page(image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    resized = image.resize((size, size), Image.Resampling.BICUBIC)
    return np.array(resized.convert("RGB") if resized.mode == "L" else resized).transpose(2, 0, 1)


def _levels(raster: Raster, values: Values, window: Window | None) -> Values:
    with np.errstate(all="ignore"):
        if window == SIXTEEN_BITS and values.dtype == np.uint16 and (values.ndim == 3 or raster.alpha is not None):
            levels = values >> 8  # As Pillow reads such colours.
        elif window and raster.deep:
            levels = ((values.astype(np.float64) - window[0]) * 255 / (window[1] - window[0])).clip(0, 255).round()
        else:
            levels = raster.display(values).clip(0, 255).round() if raster.display else values
    return np.where(raster.measured(values), 255 - levels if raster.inverted else levels, 0)


def _opacity(alpha: Values) -> NDArray[np.uint8]:
    """Writers differ on the number that means opaque, so it is the top of the fewest bits that hold the highest."""
    if alpha.dtype == np.uint8:
        return alpha
    alpha = np.nan_to_num(alpha, posinf=0).clip(0)
    bits = max(1, round(float(alpha.max())).bit_length())
    if alpha.dtype.kind != "f" and bits > 14:
        return np.asarray(alpha >> (max(bits, 16) - 8), np.uint8)
    return np.asarray((alpha * (255 / (2**bits - 1))).clip(0, 255).round(), np.uint8)


def _on_a_page(image: Image.Image) -> Image.Image:
    """What is transparent turns white, unless that would hide a white drawing."""
    page = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if sum(page.convert("L").histogram()[:_NEARLY_WHITE]) or np.count_nonzero(image.getchannel("A").histogram()) == 1:
        return page
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")
