"""NIfTI volumes, read by nibabel, as slices along their third axis."""

import math
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from fssl_common.data.formats.raster import Raster, Values, check_size, raster_of

MAX_UNPACKED_VOXELS = 1 << 27


def frames(path: str) -> range:
    volume = _open(path)
    # A damaged header must not fill the memory. gzip packs at most 1,032 bytes into one.
    possible = math.prod(volume.shape) <= Path(path).stat().st_size * 1032
    return range(max(1, math.prod(volume.shape[2:])) if possible else 1)


def read(path: str, frame: int) -> Raster:
    volume = _open(path)
    check_size(*volume.shape[:2])
    voxels = volume.dataobj
    if path.lower().endswith(".gz") and math.prod(volume.shape) <= MAX_UNPACKED_VOXELS:
        stored = _unpacked(path, Path(path).stat().st_ctime_ns)[_place(frame, volume.shape)]
        plane = stored if (voxels.slope, voxels.inter) == (1, 0) else stored * float(voxels.slope) + float(voxels.inter)
    else:
        plane = voxels[_place(frame, volume.shape)]
    if plane.dtype.names:
        plane = structured_to_unstructured(plane)
    if plane.dtype.kind not in "uif":
        raise ValueError("it holds complex numbers.")
    return replace(raster_of(_as_in_dicom(plane, volume.affine)), unit="NIfTI values")


def _open(path: str) -> Any:
    return nibabel.load(path, mmap=False)


def _place(frame: int, shape: tuple[int, ...]) -> tuple[Any, ...]:
    later = np.unravel_index(frame, shape[2:], order="F") if shape[2:] else ()
    return (slice(None), slice(None), *map(int, later))


@lru_cache(maxsize=1)
def _unpacked(path: str, changed: int) -> Values:
    """gzip can only be read from its start, so the last volume is kept for its other slices."""
    return np.asarray(_open(path).dataobj.get_unscaled())


def _as_in_dicom(plane: Values, affine: Values) -> Values:
    """Columns run to the patient's left or back, and rows to the back or the feet."""
    (first, first_way), (second, second_way), _ = nibabel.io_orientation(affine)  # type: ignore[no-untyped-call]
    plane = plane[:: -1 if first_way > 0 else 1, :: -1 if second_way > 0 else 1]
    return plane if first > second else plane.swapaxes(0, 1)
