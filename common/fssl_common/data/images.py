"""A data set lists its images at once, and decodes only those that are asked for."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fssl_common.data.classes import class_places
from fssl_common.data.findings import Findings
from fssl_common.errors import DataError, unknown_name

log = logging.getLogger(__name__)

Indices = NDArray[np.int64]
UNLABELLED = -1
MAX_LOADED_BYTES = 16 << 30
SEARCHED_FOR_CONTENT = 1024


def class_key(name: str) -> str:
    """The folder 00012 and the label 12 are one class."""
    return str(int(name)) if name.isdecimal() else name


def is_blank(pixels: NDArray[np.uint8]) -> bool:
    return bool((pixels == pixels[:, :1, :1]).all())


@dataclass(frozen=True)
class Examples:
    images: Tensor
    """uint8, (N, 3, size, size)."""
    labels: Tensor
    """int64, (N,). UNLABELLED where there is none."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Examples":
        return Examples(self.images[index], self.labels[index])

    def __add__(self, other: "Examples") -> "Examples":
        return Examples(torch.cat([self.images, other.images]), torch.cat([self.labels, other.labels]))

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.images.to(device), self.labels.to(device))

    def in_batches(self, batches: Sequence[Tensor]) -> Iterator["Examples"]:
        """The examples at each of these indices in turn."""
        return (self[batch] for batch in batches)


@dataclass(frozen=True)
class Split:
    labels: Indices
    read: Callable[[Indices, int], Iterable[NDArray[np.uint8]]]
    """From indices and a side to each of those images, as (3, side, side). Several threads may call it at once."""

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
        if len(images) > 1 and is_blank(images[0]) and is_blank(images[-1]):
            self.refuse_blank(size)
        return Examples(torch.from_numpy(images), torch.from_numpy(self.labels[indices]))

    def refuse_blank(self, size: int) -> None:
        """Raises where a large sample shows nothing but one colour. Sound data costs a picture or two."""
        colours = set()
        for index in np.random.default_rng(0).permutation(len(self))[:SEARCHED_FOR_CONTENT]:
            (pixels,) = self.read(np.array([index]), size)
            colours.add(tuple(pixels[:, 0, 0].tolist()))
            if len(colours) > 1 or not is_blank(pixels):
                return
        if len(self) > 1:
            raise DataError(
                f"The pictures are all blank: every pixel has the colour {colours.pop()}. "
                "Check how they were exported, and that model.window, if it is set, fits their values."
            )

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
    findings: Findings = field(default_factory=Findings)
    wrappers: Sequence[str] = ()
    """The single folders around the class folders. Only a list of classes can tell that one of them is the class."""
    validation: Split | None = None
    """Images that an .npz file holds besides its training and test images. No party uses them."""

    def label_of(self, target: str) -> int:
        """By class name; a number also finds the folder 00012, or else the class at that place."""
        if (place := class_places([target], self.classes)[0]) is not None:
            return place
        numbered = {int(name): label for label, name in enumerate(self.classes) if name.isdecimal()}
        by_number = numbered or {label: label for label in range(len(self.classes))}
        if target.isdecimal() and int(target) in by_number:
            return by_number[int(target)]
        if not self.classes:
            raise DataError(f"{self.name} has no classes, so it has no class {target!r}.")
        raise unknown_name(f"class of {self.name}", target, self.classes)

    def classes_outside(self, classes: Sequence[str]) -> list[str]:
        return [name for name, place in zip(self.classes, self._places(classes), strict=True) if place is None]

    def with_classes(self, classes: Sequence[str]) -> "DataSet":
        """Labels become places in `classes`. Images of other classes lose theirs."""
        # The last entry is where UNLABELLED, as an index, lands.
        table = np.array([UNLABELLED if place is None else place for place in (*self._places(classes), None)])
        train = replace(self.train, labels=table[self.train.labels])
        test = None if self.test is None else replace(self.test, labels=table[self.test.labels])
        return DataSet(self.name, list(classes), train, test, self.fingerprint, self.findings)

    def _places(self, classes: Sequence[str]) -> list[int | None]:
        """A site that holds one class, with a folder for each patient in it, looks like a wrapper around classes."""
        places = class_places(self.classes, classes)
        around = [place for place in class_places(self.wrappers, classes) if place is not None]
        return [around[0]] * len(places) if around and None in places else places

    def with_test_split(self) -> "DataSet":
        """For evaluation. Data without test images gives up a fixed fifth of its labelled ones."""
        labelled = np.flatnonzero(self.train.labels != UNLABELLED)
        if len(labelled) < 2:
            raise DataError(f"Measuring accuracy needs labels, but {self.name} has no class folders or `y`.")
        if len(self.classes) < 2:
            raise DataError(f"{self.name} has one class only, {self.classes[0]!r}, so any model would score 100%.")
        if self.test is not None and len(self.test.labelled()):
            if not np.isin(self.test.labels, self.train.labels[labelled]).any():
                raise DataError(f"No class is shared by the training and the test images of {self.name}.")
            return replace(self, test=self.test.labelled())
        if self.test is not None:
            log.warning("No test image of %s has a training class. A fifth of the training images stand in.", self.name)
        test = np.random.default_rng(0).permutation(labelled)[: max(1, len(labelled) // 5)]
        train = np.setdiff1d(np.arange(len(self.train)), test)
        return replace(self, train=self.train.subset(train), test=self.train.subset(test))

    def for_evaluation(self, size: int, bank: int | None, test: int | None) -> tuple[Examples, Examples]:
        """Labelled training images and test images: fixed samples of at most these counts."""
        data = self.with_test_split()
        assert data.test is not None
        return data.train.labelled().sample(bank, 0).load(size), data.test.sample(test, 0).load(size)
