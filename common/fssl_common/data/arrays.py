"""Images in .npz files: `x` is N x H x W x 3, and `y`, if there, holds N labels."""

import hashlib
import io
import math
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fssl_common.data.classes import as_in, in_numeric_order
from fssl_common.data.findings import Findings
from fssl_common.data.formats.raster import Values, raster_of
from fssl_common.data.images import UNLABELLED, DataSet, Examples, Indices, Split
from fssl_common.data.pictures import to_pixels
from fssl_common.data.scale import SAMPLED_PICTURES, Scale, Window, scale_of
from fssl_common.errors import DataError
from fssl_common.runtime.files import write_atomically

_KEYS = (("x_{}", "y_{}"), ("X_{}", "y_{}"), ("X_{}", "Y_{}"), ("{}_x", "{}_y"), ("{}_images", "{}_labels"))
"""Of a file that holds several splits, as Keras and MedMNIST write it."""
_NO_CLASS = str(UNLABELLED)

_Part = tuple[Values, list[str]]
"""Images, and the name of each one's class."""


@contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, Values]]:
    """It never unpickles."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            yield archive
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} cannot be read as .npz: {error}") from error
    except MemoryError:
        raise DataError(f"{path} does not fit into memory. Give its images as a folder of pictures.") from None


def _require(archive: Mapping[str, Values], key: str, path: Path) -> Values:
    if key not in archive:
        raise DataError(f"{path} lacks the array {key!r}. It has: {', '.join(archive)}.")
    return archive[key]


def read_npz(path: Path, *keys: str) -> dict[str, Values]:
    with _opened(path) as archive:
        return {key: _require(archive, key, path) for key in keys}


def as_images(array: Values, path: Path) -> NDArray[np.uint8]:
    """Of values that need no scale, such as a trigger's."""
    array = _channels_last(array, path)
    if not 0 <= array.min() <= array.max() <= 255:
        raise DataError(f"{path} must hold pixel values from 0 to 255, or floats from 0 to 1.")
    scale = 255 if array.dtype.kind == "f" and array.max() <= 1 else 1
    return np.asarray(np.round(array * scale), np.uint8)


def _channels_last(array: Values, path: Path) -> Values:
    """N x H x W for grey."""
    if array.ndim == 4 and array.shape[3] not in (1, 3, 4) and array.shape[1] in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    if array.ndim == 4 and array.shape[3] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 3 or (array.ndim == 4 and array.shape[3] in (3, 4))):
        raise DataError(f"{path} must hold images as N x H x W x 3 or N x H x W, not {array.shape}.")
    if array.dtype.kind not in "biuf":
        raise DataError(f"{path} must hold pixel values as real numbers, not as {array.dtype}.")
    return array * np.uint8(255) if array.dtype.kind == "b" else array


def array_split(images: Values, labels: Any, window: Window | None = None) -> Split:
    def read(indices: Indices, size: int) -> Iterable[NDArray[np.uint8]]:
        if images.dtype != np.uint8:
            return (to_pixels(raster_of(images[index]), size, window) for index in indices)
        if images.shape[1:] == (size, size, 3):
            return (images[index].transpose(2, 0, 1) for index in indices)
        return (to_pixels(Image.fromarray(images[index]), size) for index in indices)

    return Split(np.asarray(labels, np.int64), read)


def open_npz(train: Path, test: Path | None = None, window: Window | None = None) -> DataSet:
    findings, paths = Findings(), [train, test] if test else [train]
    parts = _read_parts(train, findings)
    if test:
        parts["test"] = _read_parts(test, findings, "test")["test"]
    if "test" not in parts and "val" in parts:
        parts["test"] = parts.pop("val")
    spelled = as_in((name for _, names in parts.values() for name in names), parts["train"][1])
    classes = in_numeric_order(set(spelled.values()) - {_NO_CLASS})
    places = {name: label for label, name in enumerate(classes)}
    _find_scales([images for images, _ in parts.values()], window, train, findings)

    splits = {}
    for key, (images, names) in parts.items():
        scale = findings.scales.get(raster_of(images[0]).kind)
        labels = [places.get(spelled[name], UNLABELLED) for name in names]
        splits[key] = array_split(images, labels, scale.window if scale else None)

    def fingerprint() -> str:
        return hashlib.sha256(b"".join(map(_digest, paths))).hexdigest()

    return DataSet(
        str(train), classes, splits["train"], splits.get("test"), fingerprint, findings, (), splits.get("val")
    )


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _read_parts(path: Path, findings: Findings, main: str = "train") -> dict[str, _Part]:
    """By split. `x` and `y` are the `main` one."""
    with _opened(path) as archive:
        keys = {main: ("x", "y")}
        for images, labels in () if "x" in archive else _KEYS:
            if images.format(main) in archive and (labels.format(main) in archive or keys[main][0] == "x"):
                splits = [split for split in ("train", "test", "val") if images.format(split) in archive]
                keys = {split: (images.format(split), labels.format(split)) for split in splits}
        parts = {split: _read_part(archive, *pair, path, findings) for split, pair in keys.items()}
        used = [key for pair in keys.values() for key in pair]
        if unused := [key for key in archive if key not in used]:
            findings.warn(f"Of {path}, only {', '.join(used)} are read, and not {', '.join(unused)}.")
        return parts


def _read_part(archive: Mapping[str, Values], x: str, y: str, path: Path, findings: Findings) -> _Part:
    images = _channels_last(_require(archive, x, path), path)
    labels = archive[y] if y in archive else np.full(len(images), UNLABELLED)
    if labels.ndim == 2 and len(labels) == len(images) and labels.shape[1] > 1:
        if np.isin(labels, (0, 1)).all() and labels.sum(1).max() <= 1:
            labels = np.where(labels.any(1), labels.argmax(1), UNLABELLED)
        else:
            findings.warn(f"`{y}` in {path} has several labels for an image, so the images count as unlabelled.")
            labels = np.full(len(images), UNLABELLED)
    if labels.size != len(images):
        raise DataError(f"{path} has {len(images)} images in `{x}`, but {labels.size} labels in `{y}`.")
    names = list(map(_class_name, labels.reshape(-1).tolist()))
    if set(names) == {_NO_CLASS, "1"}:
        findings.warn(f"In `{y}` of {path}, -1 means no class. For two classes, use 0 and 1.")
    return images, names


def _class_name(label: object) -> str:
    if isinstance(label, float):
        return _NO_CLASS if math.isnan(label) else str(int(label)) if label.is_integer() else f"{label:g}"
    return label.decode() if isinstance(label, bytes) else str(label)


def _find_scales(arrays: list[Values], window: Window | None, path: Path, findings: Findings) -> None:
    by_kind = defaultdict(list)
    for images in arrays:
        if images.dtype != np.uint8:
            by_kind[raster_of(images[0]).kind].append(images)
    for kind, group in by_kind.items():
        scale = Scale(window) if window else _scale(group)
        if scale is None:
            raise DataError(f"{path} has no pixel values that are finite numbers.")
        findings.add_scale(kind, scale)


def _scale(arrays: list[Values]) -> Scale | None:
    if all(images.dtype.kind != "f" and 0 <= images.min() <= images.max() <= 255 for images in arrays):
        return Scale((0, 255), (0, 255))  # NumPy widens 8-bit values at the slightest cause.
    chosen = (np.random.RandomState(0).permutation(len(images))[:SAMPLED_PICTURES] for images in arrays)
    return scale_of(raster_of(images[i]) for images, indices in zip(arrays, chosen, strict=True) for i in indices)


def save_npz(path: Path, examples: Examples, classes: Sequence[str]) -> None:
    buffer, names = io.BytesIO(), np.array([*classes, str(UNLABELLED)])
    np.savez(buffer, x=examples.images.permute(0, 2, 3, 1).numpy(), y=names[examples.labels.numpy()])
    write_atomically(path, buffer.getvalue())
