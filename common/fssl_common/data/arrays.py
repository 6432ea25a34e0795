"""Images in .npz files: `x` is N x H x W x 3 uint8, and `y`, if there, holds N labels."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fssl_common.data.images import UNLABELLED, DataSet, Examples, Indices, Split
from fssl_common.data.pictures import to_pixels
from fssl_common.errors import DataError
from fssl_common.runtime.files import write_atomically


def read_npz(path: Path, *required: str, optional: tuple[str, ...] = ()) -> dict[str, NDArray[Any]]:
    """Reads these keys only, and never unpickles."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if missing := [key for key in required if key not in archive]:
                raise DataError(f"{path} lacks the array {missing[0]!r}. It has: {', '.join(archive)}.")
            return {key: archive[key] for key in required + optional if key in archive}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} cannot be read as .npz: {error}") from error


def as_images(array: NDArray[Any], path: Path) -> NDArray[np.uint8]:
    """N x H x W for grey, else with the channels last."""
    if array.ndim == 4 and array.shape[3] not in (1, 3, 4) and array.shape[1] in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    if array.ndim == 4 and array.shape[3] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 3 or (array.ndim == 4 and array.shape[3] in (3, 4))):
        raise DataError(f"{path} must hold images as N x H x W x 3 or N x H x W, not {array.shape}.")
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "iuf" or not 0 <= array.min() <= array.max() <= 255:
        raise DataError(f"{path} must hold pixel values from 0 to 255, or floats from 0 to 1.")
    scale = 255 if array.dtype.kind == "f" and array.max() <= 1 else 1
    return np.asarray(np.round(array * scale), np.uint8)


def array_split(images: NDArray[np.uint8], labels: Any) -> Split:
    def read(indices: Indices, size: int) -> Iterable[NDArray[np.uint8]]:
        if images.shape[1:] == (size, size, 3):
            return (images[index].transpose(2, 0, 1) for index in indices)
        return (to_pixels(Image.fromarray(images[index]), size) for index in indices)

    return Split(np.asarray(labels, np.int64), read)


def open_npz(train: Path, test: Path | None = None) -> DataSet:
    paths = [train, test] if test else [train]
    parts = [_read_part(path) for path in paths]
    found = {name for _, names in parts for name in names} - {str(UNLABELLED)}
    classes = sorted(found, key=lambda name: (int(name) if name.isdecimal() else -1, name))
    labels = {name: label for label, name in enumerate(classes)}
    splits = [array_split(images, [labels.get(n, UNLABELLED) for n in names]) for images, names in parts]

    def fingerprint() -> str:
        return hashlib.sha256(b"".join(hashlib.sha256(p.read_bytes()).digest() for p in paths)).hexdigest()

    return DataSet(str(train), classes, splits[0], splits[1] if test else None, fingerprint)


def _read_part(path: Path) -> tuple[NDArray[np.uint8], list[str]]:
    arrays = read_npz(path, "x", optional=("y",))
    images = as_images(arrays["x"], path)
    labels = arrays.get("y", np.full(len(images), UNLABELLED)).reshape(-1)
    if len(labels) != len(images):
        raise DataError(f"{path} has {len(images)} images in `x`, but {len(labels)} labels in `y`.")
    return images, [f"{label:g}" if isinstance(label, float) else str(label) for label in labels.tolist()]


def save_npz(path: Path, examples: Examples, classes: Sequence[str]) -> None:
    buffer, names = io.BytesIO(), np.array([*classes, str(UNLABELLED)])
    np.savez(buffer, x=examples.images.permute(0, 2, 3, 1).numpy(), y=names[examples.labels.numpy()])
    write_atomically(path, buffer.getvalue())
