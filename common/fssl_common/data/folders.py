"""A folder of pictures, with or without class folders and train/test folders."""

import hashlib
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fssl_common.data.cache import FileCache
from fssl_common.data.images import UNLABELLED, DataSet, Indices, Split
from fssl_common.data.pictures import SUFFIXES, open_picture, to_pixels
from fssl_common.errors import DataError

log = logging.getLogger(__name__)

MAX_NAMED_FILES = 20
_LITTER = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_TEST_NAMES = ("test", "val", "valid", "validation")
# Tiny ImageNet keeps its validation labels in a file, and bounding boxes beside its pictures.
_ANNOTATIONS = "val_annotations.txt"
_SIDE_FILES = (_ANNOTATIONS, "_boxes.txt")

Listing = list[tuple[str, str | None]]
"""Each picture's path and class name."""


def open_folder(root: Path) -> DataSet:
    folders = {entry.name.lower(): entry.path for entry in _entries(str(root)) if entry.is_dir()}
    train = _list_pictures(folders.get("train", str(root)))
    if not train:
        raise DataError(f"{folders.get('train', root)} holds no pictures (JPEG, PNG, BMP, GIF, TIFF, WebP).")
    candidates = [folders[name] for name in _TEST_NAMES if name in folders and "train" in folders]
    test = _test_pictures(candidates, {name for _, name in train})
    classes = sorted({name for _, name in train + test if name is not None})
    paths = [path for path, _ in train + test]
    known = FileCache(root, paths)

    @cache
    def fingerprint() -> str:
        """Of names and content, so that a copy on another machine has the same."""
        digest, prefix = hashlib.sha256(), len(str(root))
        contents = known.through("sha256", paths, lambda path: hashlib.sha256(Path(path).read_bytes()).digest())
        for path, content in zip(paths, contents, strict=True):
            digest.update(os.fsencode(path[prefix:]) + content)
        return digest.hexdigest()

    labels = {None: UNLABELLED} | {name: label for label, name in enumerate(classes)}
    splits = [file_split([p for p, _ in part], [labels[name] for _, name in part], known) for part in (train, test)]
    return DataSet(str(root), classes, splits[0], splits[1] or None, fingerprint)


def file_split(paths: Sequence[str], labels: Sequence[int], known: FileCache) -> Split:
    def read(indices: Indices, size: int) -> Iterator[NDArray[np.uint8]]:
        corrupt: list[str] = []

        def decode(path: str) -> bytes:
            try:
                return to_pixels(open_picture(Path(path)), size).tobytes()
            except DataError as error:
                corrupt.append(str(error))
                return b""

        for pixels in known.through(f"pixels {size}", (paths[index] for index in indices), decode):
            if len(corrupt) == MAX_NAMED_FILES:
                break
            if pixels:
                yield np.frombuffer(pixels, np.uint8).reshape(3, size, size)
        if corrupt:
            raise DataError("\n".join(corrupt))

    return Split(np.array(labels, np.int64), read)


def _test_pictures(folders: list[str], classes: set[str | None]) -> Listing:
    """Of the first folder that has a training class: a published test set often has no labels."""
    listings = []
    for folder in folders:
        listings.append(_annotated(_list_pictures(folder), Path(folder, _ANNOTATIONS)))
        if any(name in classes for _, name in listings[-1]):
            return listings[-1]
    return listings[0] if listings else []


def _annotated(listing: Listing, annotations: Path) -> Listing:
    if not annotations.is_file():
        return listing
    rows = [line.split() for line in annotations.read_text("utf-8-sig", "replace").splitlines()]
    classes = {row[0]: row[1] for row in rows if len(row) > 1}
    if missing := [path for path, _ in listing if Path(path).name not in classes]:
        raise DataError(f"{annotations} gives no class for {len(missing)} pictures, such as {missing[0]}.")
    return [(path, classes[Path(path).name]) for path, _ in listing]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    return sorted(kept, key=lambda entry: entry.name)


def _files(entries: list[os.DirEntry[str]], seen: set[Path]) -> Iterator[str]:
    for entry in entries:
        if not entry.is_dir():
            yield entry.path
        elif (real := Path(entry.path).resolve()) not in seen:  # A link may lead back up the tree.
            seen.add(real)
            yield from _files(_entries(entry.path), seen)


def _list_pictures(folder: str) -> Listing:
    listing: Listing = []
    skipped: Counter[str] = Counter()
    seen = {Path(folder).resolve()}
    for entry in _entries(folder):
        # macOS stores an accent as a character of its own, and other systems do not.
        name = unicodedata.normalize("NFC", entry.name) if entry.is_dir() else None
        for path in _files([entry], seen):
            suffix = os.path.splitext(path)[1].lower()  # noqa: PTH122 (pathlib is slow on 50,000 files)
            if suffix in SUFFIXES:
                listing.append((path, name))
            elif not path.endswith(_SIDE_FILES):
                skipped[suffix or "no suffix"] += 1
    if skipped:
        kinds = ", ".join(f"{count} x {suffix}" for suffix, count in skipped.most_common(5))
        log.warning("Skipped files in %s that are not in a picture format: %s.", folder, kinds)
    return listing
