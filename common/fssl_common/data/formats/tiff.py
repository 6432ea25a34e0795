"""TIFF files, read by tifffile."""

import logging
import os
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, BinaryIO

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from fssl_common.data.formats import ordinary
from fssl_common.data.formats.raster import Picture, Values, check_size, raster_of, upright

log = logging.getLogger(__name__)

_ORIENTATION, _NO_DATA = 274, 42113


def frames(path: str) -> list[int]:
    """Thumbnails, masks and the smaller levels of a pyramid are no pictures of their own."""
    with TiffFile(path) as tiff:
        if _has_one_header(tiff):
            return list(
                range(min((tiff.imagej_metadata or {})["images"], tiff.filehandle.size // tiff.pages.first.nbytes))
            )
        pages = (page.aspage() for page in tiff.pages)
        return [number for number, page in enumerate(pages) if not (page.is_reduced or page.is_mask)] or [0]


def read(file: BinaryIO, frame: int) -> Picture:
    with TiffFile(file) as tiff:
        stacked = frame > 0 and _has_one_header(tiff)
        page = tiff.pages.first if stacked or not frame else _later_page(tiff, file, frame)
        check_size(page.imagelength, page.imagewidth)
        if _needs_colour_conversion(page):
            file.seek(0)
            return ordinary.read(file, frame)
        if page.imagedepth > 1 or page.dtype is None or page.dtype.kind not in "uif":
            raise ValueError("it holds complex numbers or a tiled volume. Save it as pages of real numbers.")
        if stacked:
            page.dataoffsets = tuple(offset + frame * page.nbytes for offset in page.dataoffsets)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        bands = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        raster = raster_of(upright(_shown_bands(bands, page), page.tags.valueof(_ORIENTATION)))
        no_data = (page.nodata, page.nodata) if _declares_no_data(page) and raster.deep else None
        return replace(raster, inverted=page.photometric == PHOTOMETRIC.MINISWHITE, no_data=no_data)


def _has_one_header(tiff: Any) -> bool:
    """ImageJ saves a large stack so, with the slices one after another."""
    return bool(tiff.is_imagej and not tiff.pages.is_multipage and tiff.imagej_metadata.get("images", 1) > 1)


def _later_page(tiff: TiffFile, file: BinaryIO, frame: int) -> TiffPage:
    tiff.filehandle.seek(_page_offsets(file.name, os.fstat(file.fileno()).st_ctime_ns)[frame])
    return TiffPage(tiff, frame)


@lru_cache(maxsize=256)
def _page_offsets(path: str, changed: int) -> list[int]:
    """Each page points to the next, so finding one means passing all before it."""
    with TiffFile(path) as tiff:
        return [page.offset for page in tiff.pages]


def _needs_colour_conversion(page: TiffPage) -> bool:
    """tifffile hands over palettes, inks, packed bits and premultiplied colours as they are stored."""
    plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    premultiplied = tuple(page.extrasamples) == (EXTRASAMPLE.ASSOCALPHA,) and page.samplesperpixel == 4
    return not plain or (premultiplied and page.dtype in (np.uint8, np.uint16)) or page.bitspersample in (1, 2, 4)


def _declares_no_data(page: TiffPage) -> bool:
    """tifffile gives 0 for a mark that is absent, or that the sample type cannot hold."""
    mark = page.tags.valueof(_NO_DATA)
    return mark is not None and bool(page.nodata == page.nodata) and (page.nodata != 0 or not mark.strip("0. "))


def _shown_bands(bands: Values, page: TiffPage) -> Values:
    """One band or three, and then alpha if there is one."""
    count, extras = bands.shape[2], page.extrasamples
    first_extra = count - len(extras)
    alpha = [first_extra + place for place, extra in enumerate(extras) if extra != EXTRASAMPLE.UNSPECIFIED]
    if count == 4 and not extras:
        alpha = [3]
    others = [band for band in range(count) if band not in alpha]
    shown = others[: 3 if len(others) >= 3 else 1]
    if len(shown) < len(others):
        _warn_of_bands(len(others), len(shown))
    return bands if len(shown + alpha[:1]) == count else bands[..., shown + alpha[:1]]


@cache
def _warn_of_bands(count: int, shown: int) -> None:
    log.warning("Some TIFF files have %d bands. The model sees the first %d.", count, shown)
