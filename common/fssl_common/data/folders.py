"""A folder of pictures, with or without class folders and train/test folders."""

import hashlib
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from fssl_common.data.images import UNLABELLED, DataSet, Split
from fssl_common.data.pictures import SUFFIXES, open_picture
from fssl_common.errors import DataError

log = logging.getLogger(__name__)

_LITTER = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_TEST_NAMES = ("test", "val", "valid", "validation")

Listing = list[tuple[str, str | None]]
"""Each picture's path and class name."""


def open_folder(root: Path) -> DataSet:
    folders = {entry.name.lower(): entry.path for entry in _entries(str(root)) if entry.is_dir()}
    train = _list_pictures(folders.get("train", str(root)))
    if not train:
        raise DataError(f"{folders.get('train', root)} holds no pictures (JPEG, PNG, BMP, GIF, TIFF, WebP).")
    test_name = next((name for name in _TEST_NAMES if name in folders and "train" in folders), None)
    test = _list_pictures(folders[test_name]) if test_name else []
    classes = sorted({name for _, name in train + test if name is not None})

    @cache
    def fingerprint() -> str:
        """Of names and content, so that a copy on another machine has the same."""
        digest, prefix = hashlib.sha256(), len(str(root))
        for path, _ in train + test:
            digest.update(os.fsencode(path[prefix:]) + hashlib.sha256(Path(path).read_bytes()).digest())
        return digest.hexdigest()

    return DataSet(str(root), classes, _split(train, classes), _split(test, classes) or None, fingerprint)


def _split(listing: Listing, classes: list[str]) -> Split:
    labels = {None: UNLABELLED} | {name: label for label, name in enumerate(classes)}
    return Split(
        np.array([labels[name] for _, name in listing], np.int64),
        lambda index: open_picture(Path(listing[index][0])),
    )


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
            else:
                skipped[suffix or "no suffix"] += 1
    if skipped:
        kinds = ", ".join(f"{count} x {suffix}" for suffix, count in skipped.most_common(5))
        log.warning("Skipped files in %s that are not in a picture format: %s.", folder, kinds)
    return listing
