"""DICOM files, read by pydicom. Only the fields that describe the pixels are looked at."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut, apply_voi, apply_windowing
from pydicom.pixels.utils import pixel_array
from pydicom.tag import Tag

from fssl_common.data.formats import dicom_codecs
from fssl_common.data.formats.raster import Raster, Values, check_size

_LISTED: list[Any] = [Tag("SOPClassUID"), Tag("NumberOfFrames"), Tag("Rows")]
_LAST_LISTED = int(max(_LISTED))
_SYNTAXES: dict[object, uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}

dicom_codecs.register()


def frames(path: str) -> range:
    with open(path, "rb") as file:  # noqa: PTH123 (pathlib is slow on 50,000 files)
        header = read_partial(file, lambda tag, *_: int(tag) > _LAST_LISTED, force=True, specific_tags=_LISTED)
        length = file.seek(0, os.SEEK_END)
    if "Rows" not in header:
        content = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
        return range(0 if content and "Image Storage" not in content.name else 1)
    count = _frame_count(header)
    return range(count if count <= length else 1)  # A damaged count must not fill the memory.


def read(path: str, frame: int) -> Raster:
    data = dcmread(path, force=True, defer_size="64 KB")
    if "Rows" not in data:
        raise ValueError("it is no DICOM file, or it ends before its pixels.")
    check_size(data.Rows, data.Columns)
    stored = _stored_values(path, data, frame)
    colours = data.PhotometricInterpretation
    if colours == "PALETTE COLOR":
        spare_bits = data.RedPaletteColorLookupTableDescriptor[2] - 8
        return Raster((apply_color_lut(stored, data)[..., :3] >> spare_bits).astype(np.uint8))
    if stored.ndim == 3:
        return Raster(stored, unit="DICOM colours")
    if data.get("BitsAllocated") == 1:
        stored = stored * np.uint8(255)
    rescaling = _of_frame(data, frame, "PixelValueTransformationSequence")
    padding = [data[key].value for key in ("PixelPaddingValue", "PixelPaddingRangeLimit") if data.get(key) is not None]
    marks = _rescaled(np.array(padding).astype(stored.dtype), rescaling).tolist()
    return Raster(
        _rescaled(stored, rescaling),
        inverted=colours == "MONOCHROME1",
        no_data=(min(marks), max(marks)) if marks else None,
        display=_display(_of_frame(data, frame, "FrameVOILUTSequence")),
        unit="DICOM values",
    )


def _frame_count(data: Dataset) -> int:
    return max(1, int(data.get("NumberOfFrames") or 1))


def _stored_values(path: str, data: Dataset, frame: int) -> Values:
    syntax = data.file_meta.get("TransferSyntaxUID")
    if syntax is None:  # Old scanners write no file header.
        data.file_meta.TransferSyntaxUID = _SYNTAXES[data.original_encoding]
    # From a path, pydicom reads one frame and not all.
    alone = _frame_count(data) > 1 and syntax not in (None, uid.DeflatedExplicitVRLittleEndian)
    return pixel_array(path if alone else data, index=frame)


def _of_frame(data: Dataset, frame: int, group: str) -> Dataset:
    """An enhanced file keeps such fields for each frame, or for all, in a group of their own."""
    own = data.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for groups in (*own, *data.get("SharedFunctionalGroupsSequence", [])):
        if groups.get(group):
            found: Dataset = groups[group][0]
            return found
    return data


def _rescaled(stored: Values, fields: Dataset) -> Values:
    if fields.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, fields)
    slope, intercept = float(fields.get("RescaleSlope") or 1), float(fields.get("RescaleIntercept") or 0)
    return stored if (slope, intercept) == (1, 0) else stored.astype(np.float64) * slope + intercept


def _display(fields: Dataset) -> Callable[[Values], Values] | None:
    centre, width = _first(fields.get("WindowCenter")), _first(fields.get("WindowWidth"))
    function = fields.get("VOILUTFunction") or "LINEAR"
    if centre is not None and width is not None and width > (1 if function == "LINEAR" else 0):
        screen = Dataset()  # pydicom maps a window onto the range that these fields describe.
        screen.PhotometricInterpretation, screen.BitsStored, screen.PixelRepresentation = "MONOCHROME2", 8, 0
        screen.WindowCenter, screen.WindowWidth, screen.VOILUTFunction = centre, width, function
        return lambda values: apply_windowing(values, screen)
    if fields.get("VOILUTSequence"):
        top = 2 ** fields.VOILUTSequence[0].LUTDescriptor[2] - 1
        return lambda values: apply_voi(values.round().astype(np.int64), fields) * (255 / top)
    return None


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, MultiValue) else value
