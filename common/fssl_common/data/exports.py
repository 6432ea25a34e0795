"""Copies of a data set's pictures that a user asks for. Only the owner can read them."""

import itertools
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageDraw, PngImagePlugin

from fssl_common.data.images import UNLABELLED, Split
from fssl_common.data.tree import CONTACT_SHEET
from fssl_common.errors import DataError

_SIGNATURE = "Written by fssl data"
"""It marks the files that may be replaced."""
_COLUMNS, _ROWS = 10, 12
_SMALLEST_TILE, _LARGEST_TILE = 96, 224
_GAP, _CAPTION = 4, 14


def check_target(path: Path, source: Path) -> None:
    """Raises unless `save_pictures` would destroy nothing there."""
    if not path.parent.is_dir():
        raise DataError(f"There is no folder {path.parent} to save {path.name} in.")
    if not os.path.lexists(path):
        return
    is_source = source.exists() and path.exists() and path.resolve().is_relative_to(source.resolve())
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if archive.comment == _SIGNATURE.encode() and not is_source:
            return
    raise DataError(f"{path} exists already, and would be lost. Save under another name, or delete it.")


def save_pictures(path: Path, pictures: Split, classes: Sequence[str], size: int) -> None:
    """As `x` and `y`, a picture at a time, so that they need not fit into memory."""
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = _SIGNATURE.encode()
        with archive.open("x.npy", "w", force_zip64=True) as x:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(pictures), size, size, 3)}
            np.lib.format.write_array_header_1_0(x, header)
            for pixels in pictures.read(np.arange(len(pictures)), size):
                x.write(pixels.transpose(1, 2, 0).tobytes())
        with archive.open("y.npy", "w", force_zip64=True) as y:
            np.save(y, np.array([*classes, str(UNLABELLED)])[pictures.labels])


def save_contact_sheet(folder: Path, pictures: Split, classes: Sequence[str], size: int) -> Path:
    names = (f"{CONTACT_SHEET}{f'-{number}' if number > 1 else ''}.png" for number in itertools.count(1))
    path = next(folder / name for name in names if not os.path.lexists(folder / name) or _is_sheet(folder / name))
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Comment", _SIGNATURE)
    sheet = _contact_sheet(pictures, classes, size)
    with _replacing(path) as file:
        sheet.save(file, "PNG", pnginfo=notes)
    return path


def _contact_sheet(pictures: Split, classes: Sequence[str], size: int) -> Image.Image:
    """An even spread of each class."""
    labels = list(dict.fromkeys(pictures.labels.tolist()))
    labels = [labels[place] for place in _spread(len(labels), _COLUMNS * _ROWS)]
    each = _COLUMNS * (_ROWS // len(labels)) or _COLUMNS * _ROWS // len(labels)
    members = [np.flatnonzero(pictures.labels == label) for label in labels]
    chosen = np.concatenate([indices[_spread(len(indices), each)] for indices in members])

    tile = min(max(size, _SMALLEST_TILE), _LARGEST_TILE)
    width, height = tile + _GAP, tile + _GAP + _CAPTION
    rows = -(-len(chosen) // _COLUMNS)
    sheet = Image.new("RGB", (min(len(chosen), _COLUMNS) * width + _GAP, rows * height + _GAP), (205, 215, 230))
    for place, (index, pixels) in enumerate(zip(chosen, pictures.read(chosen, size), strict=True)):
        cell = Image.new("RGB", (tile, tile + _CAPTION), (205, 215, 230))
        resampling = Image.Resampling.NEAREST if size < tile else Image.Resampling.BICUBIC
        cell.paste(Image.fromarray(pixels.transpose(1, 2, 0)).resize((tile, tile), resampling))
        caption = [*classes, "no class"][pictures.labels[index]]
        ImageDraw.Draw(cell).text((0, tile + 1), caption.encode(errors="replace").decode()[:60], "black")
        sheet.paste(cell, (_GAP + place % _COLUMNS * width, _GAP + place // _COLUMNS * height))
    return sheet


def _spread(count: int, most: int) -> list[int]:
    taken = min(count, most)
    return [(2 * number + 1) * count // (2 * taken) for number in range(taken)]


def _is_sheet(path: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as picture:
        return picture.info.get("Comment") == _SIGNATURE
    return False


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file is whole or absent. mkstemp makes it private."""
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".fssl-", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
