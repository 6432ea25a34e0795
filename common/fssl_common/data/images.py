"""A data set lists its images at once, and decodes only those that are asked for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fssl_common.errors import DataError, unknown_name

Indices = NDArray[np.int64]
UNLABELLED = -1
MAX_LOADED_BYTES = 16 << 30


def class_key(name: str) -> str:
    """The folder 00012 and the label 12 are one class."""
    return str(int(name)) if name.isdecimal() else name


@dataclass(frozen=True)
class Examples:
    images: Tensor
    """uint8, (N, 3, size, size)."""
    labels: Tensor
    """int64, (N,). UNLABELLED where there is none."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Tensor | slice) -> "Examples":
        return Examples(self.images[index], self.labels[index])

    def __add__(self, other: "Examples") -> "Examples":
        return Examples(torch.cat([self.images, other.images]), torch.cat([self.labels, other.labels]))

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.images.to(device), self.labels.to(device))


@dataclass(frozen=True)
class Split:
    labels: Indices
    read: Callable[[Indices, int], Iterable[NDArray[np.uint8]]]
    """From indices and a side to each of those images, as (3, side, side)."""

    def __len__(self) -> int:
        return len(self.labels)

    def load(self, size: int, indices: Indices | None = None) -> Examples:
        indices = np.arange(len(self)) if indices is None else indices
        if len(indices) * 3 * size * size > MAX_LOADED_BYTES:
            raise DataError(
                f"{len(indices)} images of {size} pixels pass the limit of {MAX_LOADED_BYTES >> 30} GiB "
                "that one party holds in memory. Use fewer images, or a smaller model.image_size."
            )
        images = np.empty((len(indices), 3, size, size), np.uint8)
        for row, pixels in enumerate(self.read(indices, size)):
            images[row] = pixels
        return Examples(torch.from_numpy(images), torch.from_numpy(self.labels[indices]))

    def subset(self, indices: Indices) -> "Split":
        return Split(self.labels[indices], lambda chosen, size: self.read(indices[chosen], size))

    def sample(self, count: int | None, seed: int) -> "Split":
        """At most `count` images, in random order."""
        return self.subset(np.random.default_rng(seed).permutation(len(self))[:count])

    def labelled(self) -> "Split":
        return self.subset(np.flatnonzero(self.labels != UNLABELLED))


@dataclass(frozen=True)
class DataSet:
    name: str
    classes: list[str]
    train: Split
    test: Split | None
    fingerprint: Callable[[], str]
    """Changes when the images do."""

    def label_of(self, target: str) -> int:
        """By class name; a number also finds the folder 00012, or else the class at that place."""
        if target in self.classes:
            return self.classes.index(target)
        numbered = {int(name): label for label, name in enumerate(self.classes) if name.isdecimal()}
        by_number = numbered or {label: label for label in range(len(self.classes))}
        if target.isdecimal() and int(target) in by_number:
            return by_number[int(target)]
        if not self.classes:
            raise DataError(f"{self.name} has no classes, so it has no class {target!r}.")
        raise unknown_name(f"class of {self.name}", target, self.classes)

    def classes_outside(self, classes: Sequence[str]) -> list[str]:
        known = set(map(class_key, classes))
        return [name for name in self.classes if class_key(name) not in known]

    def with_classes(self, classes: Sequence[str]) -> "DataSet":
        """Labels become places in `classes`. Images of other classes lose theirs."""
        places = {class_key(name): place for place, name in enumerate(classes)}
        # The last entry is where UNLABELLED, as an index, lands.
        table = np.array([*(places.get(class_key(name), UNLABELLED) for name in self.classes), UNLABELLED])
        train = replace(self.train, labels=table[self.train.labels])
        test = None if self.test is None else replace(self.test, labels=table[self.test.labels])
        return DataSet(self.name, list(classes), train, test, self.fingerprint)

    def with_test_split(self) -> "DataSet":
        """For evaluation. Data without test images gives up a fixed fifth of its labelled ones."""
        labelled = np.flatnonzero(self.train.labels != UNLABELLED)
        if len(labelled) < 2:
            raise DataError(f"Measuring accuracy needs labels, but {self.name} has no class folders or `y`.")
        if self.test is not None and len(self.test.labelled()):
            return DataSet(self.name, self.classes, self.train, self.test.labelled(), self.fingerprint)
        test = np.random.default_rng(0).permutation(labelled)[: max(1, len(labelled) // 5)]
        train = np.setdiff1d(np.arange(len(self.train)), test)
        splits = self.train.subset(train), self.train.subset(test)
        return DataSet(self.name, self.classes, *splits, self.fingerprint)

    def for_evaluation(self, size: int, bank: int | None, test: int | None) -> tuple[Examples, Examples]:
        """Labelled training images and test images: fixed samples of at most these counts."""
        data = self.with_test_split()
        assert data.test is not None
        return data.train.labelled().sample(bank, 0).load(size), data.test.sample(test, 0).load(size)
