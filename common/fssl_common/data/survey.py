"""What the model will see of a data set, in numbers and words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fssl_common.data.images import UNLABELLED, DataSet, Indices, Split
from fssl_common.errors import DataError

_LOW_CONTRAST = 16


def splits_of(data: DataSet) -> dict[str, Split]:
    splits = {"train": data.train, "validation": data.validation, "test": data.test}
    return {name: split for name, split in splits.items() if split}


def every_picture(data: DataSet) -> Split:
    """Of all splits, in the order of class and name. Those without a class come last."""
    splits = list(splits_of(data).values())
    labels, starts = np.concatenate([s.labels for s in splits]), np.cumsum([0, *map(len, splits)])

    def read(indices: Indices, size: int) -> Iterator[NDArray[np.uint8]]:
        owners = np.searchsorted(starts, indices, "right") - 1
        readers = [iter(split.read(indices[owners == n] - starts[n], size)) for n, split in enumerate(splits)]
        return (next(readers[owner]) for owner in owners)

    names = data.findings.names() if data.findings.names else [""] * len(labels)
    ranks = np.where(labels == UNLABELLED, len(data.classes), labels).tolist()
    order = sorted(range(len(labels)), key=lambda index: (ranks[index], names[index]))
    return Split(labels, read).subset(np.array(order, np.int64))


def survey(data: DataSet, size: int) -> dict[str, Any]:
    """Reads every picture, and raises where a party would."""
    darkest, brightest, total, flat, count = 255, 0, 0.0, 0, 0
    for split in splits_of(data).values():
        for pixels in split.read(np.arange(len(split)), size):
            darkest, brightest = min(darkest, int(pixels.min())), max(brightest, int(pixels.max()))
            flat += int(np.ptp(pixels, axis=(1, 2)).max() < _LOW_CONTRAST)
            total, count = total + float(pixels.mean()), count + 1
    data.train.refuse_blank(size)

    warnings = data.findings.warnings + data.findings.remarks
    if data.classes:
        try:
            data.with_test_split()
        except DataError as error:
            warnings.append(f"{error} The data can serve for training, but not for measuring accuracy.")
    if flat:
        warnings.append(f"{flat} of the {count} pictures are blank, or span fewer than {_LOW_CONTRAST} of 256 levels.")
    return {
        "name": data.name,
        "size": size,
        "pictures": count,
        "classes": data.classes,
        "label_tables": sorted(data.findings.tables),
        "splits": {name: _counts(split, data.classes) for name, split in splits_of(data).items()},
        "scales": {kind: {"values": s.values, "window": s.window} for kind, s in data.findings.scales.items()},
        "pixels": {"darkest": darkest, "brightest": brightest, "mean": round(total / count, 1)},
        "nearly_blank": flat,
        "skipped": dict(data.findings.skipped),
        "warnings": warnings,
    }


def _counts(split: Split, classes: list[str]) -> dict[str, Any]:
    unlabelled, *by_class = np.bincount(split.labels - UNLABELLED, minlength=len(classes) + 1).tolist()
    return {"pictures": len(split), "unlabelled": unlabelled, "classes": dict(zip(classes, by_class, strict=True))}
