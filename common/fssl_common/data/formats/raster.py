"""What a format's reader returns."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_PIXELS = 178_956_970  # Pillow's own limit.
Values = NDArray[Any]

room_in_pixels = ContextVar("room_in_pixels", default=MAX_PIXELS)
"""Less in a thread that decodes beside others."""


@dataclass(frozen=True)
class Raster:
    """A picture as the numbers that its file holds."""

    values: Values
    """H x W, or H x W x 3."""
    alpha: Values | None = None
    inverted: bool = False
    """The lowest value is white."""
    no_data: tuple[float, float] | None = None
    """The range of values that the file declares to be no measurement."""
    display: Callable[[Values], Values] | None = None
    """From values to 0..255, where the file says how it is to be shown."""
    unit: str = ""
    """Sets values apart that are not comparable with other files' values."""

    @property
    def kind(self) -> str:
        """Pictures of one kind share a scale."""
        return self.unit or ("floats" if self.values.dtype.kind == "f" else "whole numbers")

    @property
    def deep(self) -> bool:
        return self.values.dtype != np.uint8

    def measured(self, values: Values) -> NDArray[np.bool_]:
        """Which of `values`, a part of this picture, are numbers that mean something."""
        known: NDArray[np.bool_] = ~np.isnan(values)
        if self.no_data:
            known &= (values < self.no_data[0]) | (values > self.no_data[1])
        return known


Picture = Image.Image | Raster


def raster_of(bands: Values) -> Raster:
    """From H x W, or H x W x 1 to 4, where an even count ends with alpha."""
    if bands.ndim == 2:
        return Raster(bands)
    count = bands.shape[2]
    return Raster(bands[..., 0] if count < 3 else bands[..., :3], None if count % 2 else bands[..., -1])


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS / 1e6:.0f} million.")
    if height * width > room_in_pixels.get():
        raise MemoryError


def upright(values: Values, orientation: object) -> Values:
    """Turned as the orientation tag of EXIF and TIFF says."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
