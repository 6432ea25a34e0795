"""How many pictures are decoded at once."""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from statistics import fmean
from typing import TypeVar

from fssl_common.data.formats import TooLargeError
from fssl_common.data.formats.raster import MAX_PIXELS, room_in_pixels
from fssl_common.runtime.limits import usable_cores

Decoded = TypeVar("Decoded")

MOST_DECODERS = 8
# In bytes of a file. Smaller ones are mostly Python's work, which threads slow down. Larger ones need the memory.
USUAL_AT_LEAST, LARGEST_AT_MOST = 30_000, 32 << 20

_alone = ContextVar("alone", default=False)


def decoders() -> int:
    return min(MOST_DECODERS, usable_cores())


def start_no_decoders() -> None:
    """For a thread whose pool already has the right size."""
    _alone.set(True)


def each_decoded(
    decode: Callable[[tuple[str, int]], Decoded], places: Sequence[tuple[str, int]]
) -> Generator[Decoded, None, None]:
    """In order. A place is a path and a frame."""
    if _alone.get() or not _gains_from_threads(places):
        yield from map(decode, places)
        return
    # Together they hold no more than one picture at the limit. Larger ones come back, to be decoded in turn.
    pool = ThreadPoolExecutor(decoders(), initializer=room_in_pixels.set, initargs=(MAX_PIXELS // MOST_DECODERS,))
    try:
        for place, attempt in [(place, pool.submit(decode, place)) for place in places]:
            yield decode(place) if isinstance(attempt.exception(), TooLargeError) else attempt.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _gains_from_threads(places: Sequence[tuple[str, int]]) -> bool:
    """The frames of a volume are read in turn, since only the last one stays unpacked."""
    if len(places) > 1 and not any(frame for _, frame in places):
        with suppress(OSError):  # Decoding names the file.
            sizes = [os.stat(path).st_size for path, _ in places]  # noqa: PTH116 (pathlib is slow on 50,000 files)
            return fmean(sizes) >= USUAL_AT_LEAST and max(sizes) <= LARGEST_AT_MOST
    return False
