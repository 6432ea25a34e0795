"""Which values of a data set's deep pictures are black, and which are white."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fssl_common.data.formats.raster import Raster, Values

Window = tuple[float, float]
"""The value that is black, and the value that is white."""

SAMPLED_PICTURES = 256
SIXTEEN_BITS: Window = (0, 65535)
_VALUES_FROM_A_PICTURE = 1 << 18
_QUANTILES = 256
_OUTLIER_SHARE, _OUTLIER_PIXELS = 0.0005, 4
_OVERSHOOT = 0.05
_SMALLEST_MARK = 99
_POSITIVE_MARKS = (9999, 32767, 99999)
_VALUES_OF_A_DRAWING = 3  # Among so few, none can be told from a mark.
# Each with the least share of it that the values must span. Sites agree on these without knowing of each other.
_CUSTOMARY: dict[Window, float] = {
    (0, 1): 1 / 4,
    (-1, 1): 1 / 2,
    (0, 255): 1 / 4,
    (0, 1023): 1 / 2,
    (0, 4095): 1 / 2,
    (-1024, 3071): 1 / 2,  # Hounsfield units.
    (0, 16383): 1 / 2,
    SIXTEEN_BITS: 1 / 8,
    (-32768, 32767): 1 / 2,
    (0, 2**32 - 1): 1 / 2,
}


@dataclass(frozen=True)
class Scale:
    window: Window
    values: Window | None = None
    """The range found in a sample, without outliers and no-data marks. None for a window that was given."""
    usual_span: float | None = None
    """Three quarters of the sampled pictures span no more than this."""


def scale_of(rasters: Iterable[Raster]) -> Scale | None:
    """None if they hold no number."""
    summaries = [summary for summary in map(_summary, rasters) if summary is not None]
    if not summaries:
        return None
    values = _without_marks(np.unique(np.concatenate([usual for usual, _ in summaries])))
    if len(values) == 1:  # The few pixels that stand out are all that there is to see.
        values = _without_marks(np.unique([extremes for _, extremes in summaries]))
    low, high = float(values[0]), float(values[-1])
    spans = [min(usual[-1], high) - max(usual[0], low) for usual, _ in summaries]
    return Scale(_window_for(low, high), (low, high), float(np.quantile(spans, 0.75)))


def _summary(raster: Raster) -> tuple[Values, Window] | None:
    """Quantiles of the values without the few highest and lowest, and the extremes."""
    step = math.ceil(math.sqrt(raster.values.size / _VALUES_FROM_A_PICTURE))
    values = raster.values[::step, ::step]
    bands = values[0, 0].size
    values = np.sort(values[raster.measured(values) & np.isfinite(values)].astype(np.float64))
    if not values.size:
        return None
    outliers = min(max(_OUTLIER_PIXELS * bands, int(values.size * _OUTLIER_SHARE)), values.size // 16)
    places = np.linspace(outliers, values.size - 1 - outliers, _QUANTILES).round().astype(int)
    return values[places], (values[0], values[-1])


def _without_marks(values: Values) -> Values:
    """Of sorted, distinct values. A mark such as -1, -9999 or 65535 is one number, far from all the others."""

    def is_mark(value: float, neighbour: float, span: float) -> bool:
        gap = abs(value - neighbour)
        if value <= -999 or value in _POSITIVE_MARKS:
            return gap > span / 8
        if value < 0:
            return gap > span * (1 - 2 * _OVERSHOOT)
        may_be_saturated = (0, value) in _CUSTOMARY and value < SIXTEEN_BITS[1]
        return value >= _SMALLEST_MARK and gap / (64 if may_be_saturated else 2) > span

    while len(values) > _VALUES_OF_A_DRAWING:
        span = values[-2] - values[1]
        first, last = is_mark(values[0], values[1], span), is_mark(values[-1], values[-2], span)
        if not (first or last):
            break
        values = values[int(first) : len(values) - int(last)]
    return values


def _window_for(low: float, high: float) -> Window:
    for (black, white), least_share in _CUSTOMARY.items():
        slack = _OVERSHOOT * (white - black)
        if black - slack <= low and high <= white + slack:
            spanned = high - low >= least_share * (white - black) and high > white / 4
            if spanned or low == high:
                return black, white
    return (low, high) if low < high else (min(low, 0), max(high, 0))
