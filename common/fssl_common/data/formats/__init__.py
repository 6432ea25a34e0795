"""Hands each file to the library that reads its format. A library is imported when a file first needs it."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence

from fssl_common.data.formats import ordinary
from fssl_common.data.formats.raster import Picture
from fssl_common.errors import DataError

_TIFF = (".tif", ".tiff")
_DICOM = (".dcm", ".dicom", ".ima")
_NIFTI = (".nii", ".nii.gz")
_ONE_PICTURE = tuple(sorted(ordinary.SUFFIXES - set(_TIFF)))
_SUFFIXES = _ONE_PICTURE + _TIFF + _DICOM + _NIFTI
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEAD_BYTES = 132
FIRST_FRAME = (0,)

# These libraries remark on odd metadata by quoting it, and it may name a patient.
warnings.filterwarnings("ignore", module=r"(PIL|pydicom|tifffile|nibabel)(\.|$)")
for _library in ("pydicom", "tifffile", "nibabel.global", "imagecodecs"):
    logging.getLogger(_library).addFilter(lambda record: False)
    logging.getLogger(_library).propagate = False


class TooLargeError(DataError):
    """The file may be sound: it is this machine that cannot read it."""

    @classmethod
    def of(cls, path: str) -> "TooLargeError":
        return cls(f"{path} is too large for the memory that this process may use. Shrink it, or cut it into tiles.")


def is_picture_file(path: str) -> bool:
    """By its suffix, or else by DICOM's mark, since scanners name their files as they like."""
    return path.lower().endswith(_SUFFIXES) or _is_dicom(path, _head(path))


def frames_of_each(paths: Iterable[str]) -> Iterator[Sequence[int]]:
    """The numbers of each picture file's slices. There are none in a DICOM file that holds a report or an index."""
    known: dict[tuple[int, int], Sequence[int]] = {}  # Links to one file need one look at its header.
    for path in paths:
        frames: Sequence[int] = FIRST_FRAME
        if not path.lower().endswith(_ONE_PICTURE):
            try:
                status = os.stat(path)  # noqa: PTH116 (pathlib is slow on 50,000 files)
                identity = status.st_dev, status.st_ino
                frames = known[identity] = known[identity] if status.st_ino and identity in known else _frames(path)
            except Exception:  # Reading the file will say what is wrong with it, with the other damaged ones.
                pass
        yield frames


def _frames(path: str) -> Sequence[int]:
    if path.lower().endswith(_TIFF):
        from fssl_common.data.formats import tiff

        return tiff.frames(path)
    if path.lower().endswith(_NIFTI):
        from fssl_common.data.formats import nifti

        return nifti.frames(path)
    from fssl_common.data.formats import dicom

    return dicom.frames(path)


def may_be_deep(path: str) -> bool:
    """False where the first bytes show that the file has 8 bits a value."""
    head = _head(path)
    if head.startswith(b"\x89PNG"):
        return head[24:25] == b"\x10"
    return not head.startswith((b"\xff\xd8", b"GIF8", b"BM", b"RIFF"))


def read_picture(path: str, frame: int = 0) -> Picture:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (pathlib is slow on 50,000 files)
            head = file.read(_HEAD_BYTES)
            file.seek(0)
            if _is_dicom(path, head):
                from fssl_common.data.formats import dicom

                return dicom.read(path, frame)
            if head.startswith(_TIFF_STARTS):
                from fssl_common.data.formats import tiff

                return tiff.read(file, frame)
            if path.lower().endswith(_NIFTI):
                from fssl_common.data.formats import nifti

                return nifti.read(path, frame)
            return ordinary.read(file)
    except MemoryError:
        raise TooLargeError.of(path) from None
    except Exception as error:  # On damaged bytes, a decoder may raise anything.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise DataError(f"{path} cannot be read as a picture: {reason}") from error


def _is_dicom(path: str, head: bytes) -> bool:
    return head[128:] == b"DICM" or path.lower().endswith(_DICOM)


def _head(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is slow on 50,000 files)
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""
