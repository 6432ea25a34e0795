"""A folder of pictures as a data set."""

import logging
import os
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np

from fssl_common.data.classes import as_in, in_numeric_order, spellings
from fssl_common.data.findings import Findings
from fssl_common.data.images import UNLABELLED, DataSet, Split
from fssl_common.data.labelling import TINY_IMAGENET_LABELS, held_for_testing, label_as_tiny_imagenet, label_from_tables
from fssl_common.data.layout import Layout, find_layout, split_words
from fssl_common.data.listing import Listing, list_classes
from fssl_common.data.picture_files import PictureFiles
from fssl_common.data.scale import Window
from fssl_common.data.tree import Folder
from fssl_common.errors import DataError

log = logging.getLogger(__name__)

_SIDE_FILES = (TINY_IMAGENET_LABELS, "_boxes.txt")


def open_folder(root: Path, window: Window | None = None) -> DataSet:
    findings, layout = Findings(), find_layout(Folder(str(root)))
    train, test, tables = _listings(layout, findings)
    if layout.wrappers:
        findings.remarks.append(f"{'/'.join(layout.wrappers)!r} is taken for a wrapper around the class folders.")
    _count_skipped(root, train.others + test.others, tables, findings)
    paths, names = train.paths + test.paths, train.names + test.names
    files = PictureFiles(root, paths, window, findings)

    used = {names[file] for file in np.unique(files.file_of).tolist()}
    classes = (in_numeric_order if tables else sorted)(name for name in used if name is not None)
    places: dict[str | None, int] = {name: label for label, name in enumerate(classes)}
    labels = np.array([places.get(name, UNLABELLED) for name in names], np.int64)
    pictures = Split(labels[files.file_of], files.read)
    for_training, for_testing = np.split(np.arange(len(pictures)), [np.searchsorted(files.file_of, len(train.paths))])
    if not len(for_training):
        hint = next((f" To read {path}, give that file itself." for path in train.others if path.endswith(".npz")), "")
        raise DataError(f"{layout.train.path} holds no pictures (JPEG, PNG, TIFF, DICOM, NIfTI, BMP, GIF, WebP).{hint}")

    starts = [len(train.folder.path) + 1] * len(train.paths) + [len(test.folder.path) + 1] * len(test.paths)
    findings.names = lambda: [paths[file][starts[file] :].split(os.sep, 1)[-1] for file in files.file_of]
    fingerprint = cache(lambda: files.fingerprint(tables))
    splits = pictures.subset(for_training), pictures.subset(for_testing) or None
    return DataSet(str(root), classes, *splits, fingerprint, findings, layout.wrappers)


def open_file(path: Path, window: Window | None = None) -> DataSet:
    """The slices of one file, without labels."""
    findings = Findings()
    files = PictureFiles(path, [str(path)], window, findings)
    if not len(files.file_of):
        raise DataError(f"{path} holds no pictures.")
    slices = Split(np.full(len(files.file_of), UNLABELLED), files.read)
    return DataSet(str(path), [], slices, None, cache(lambda: files.fingerprint([])), findings)


def _listings(layout: Layout, findings: Findings) -> tuple[Listing, Listing, list[Path]]:
    """The training files, the test files, and the tables that gave them classes."""
    train, candidates = list_classes(layout.train), [list_classes(folder) for folder in layout.tests]
    train_tables = label_from_tables(train, candidates, findings)
    known, test, test_tables = train.classes, Listing(layout.train), []
    # The first that has a training class is taken: a published test set often has no labels.
    for number, candidate in enumerate(candidates):
        label_as_tiny_imagenet(candidate)
        tables = []
        if train_tables or not known & set(as_in(candidate.classes, known).values()):
            tables = list(
                label_from_tables(candidate, [c for c in (train, *candidates) if c is not candidate], findings)
            )
        spelled = as_in(candidate.classes, known)
        candidate.names = [name and spelled[name] for name in candidate.names]
        shared = not set(train.names).isdisjoint(candidate.names)
        if shared or number == 0:
            test, test_tables = candidate, tables
        if shared:
            break
    if not candidates and 0 < len(held := held_for_testing(train_tables)) < len(train.paths):
        train, test = _divided(train, held)
    for spare in candidates:
        if spare is not test and spare.paths:
            findings.skipped[f"in {spare.folder.name!r}, as the test folder is {test.folder.name!r}"] = len(spare.paths)
    for folder in layout.unused:
        findings.warn(f"{folder.path} is left out, since it is neither the training nor the test folder.")
    _check_classes(train, test, findings)
    return train, test, sorted({*train_tables, *test_tables})


def _divided(listing: Listing, held: set[int]) -> tuple[Listing, Listing]:
    parts = Listing(listing.folder, others=listing.others), Listing(listing.folder)
    for place, (path, name) in enumerate(zip(listing.paths, listing.names, strict=True)):
        parts[place in held].paths.append(path)
        parts[place in held].names.append(name)
    return parts


def _check_classes(train: Listing, test: Listing, findings: Findings) -> None:
    for group in spellings(sorted(train.classes)).values():
        if len(group) > 1:
            names = " and ".join(map(repr, group))
            findings.warn(f"{names} in {train.folder.path} are separate classes. If they are one, join the folders.")
    if len(train.classes) > 1 and all(map(split_words, train.classes)):
        findings.warn(
            f"The folders in {train.folder.path} are taken as classes. If they are splits, name them train and test."
        )
    if (strangers := test.classes - train.classes) and strangers != test.classes:
        findings.warn(f"{test.folder.path} has the class {min(strangers)!r}, and no training picture has it.")
    if len(train.classes) == 1 and None in train.names and not findings.tables:
        stray = train.paths[train.names.index(None)]
        findings.remarks.append(f"{min(train.classes)!r} is taken as a class, since {stray} lies beside it.")
    if train.classes and test.classes and train.classes.isdisjoint(test.classes):
        problem = f"No class is shared by {train.folder.path} and {test.folder.path}"
        if len(test.classes) == 1:
            findings.remarks.append(f"{problem}, whose pictures are all in {min(test.classes)!r} and get no class.")
            test.names = [None] * len(test.paths)
        else:
            findings.warn(f"{problem}: one has {min(train.classes)!r}, and the other {min(test.classes)!r}.")


def _count_skipped(root: Path, others: list[str], tables: list[Path], findings: Findings) -> None:
    used = set(map(str, tables))
    skipped = (path for path in others if not path.endswith(_SIDE_FILES) and path not in used)
    suffixes = Counter(os.path.splitext(path)[1].lower() or "no suffix" for path in skipped)  # noqa: PTH122 (speed)
    findings.skipped.update({f"not in a picture format ({suffix})": count for suffix, count in suffixes.items()})
    if suffixes:
        kinds = ", ".join(f"{count} x {suffix}" for suffix, count in suffixes.most_common(5))
        log.warning("Skipped files in %s that are not in a picture format: %s.", root, kinds)
