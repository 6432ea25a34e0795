"""Public data sets: scikit-learn's digits, which need no download, and those that torchvision fetches."""

import csv
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fssl_common.data.arrays import array_split
from fssl_common.data.findings import Findings
from fssl_common.data.folders import open_folder
from fssl_common.data.images import DataSet, Split
from fssl_common.data.picture_files import PictureFiles
from fssl_common.errors import DataError
from fssl_common.runtime.files import cache_folder

DIGITS_FOR_TRAINING = 1400
TINY_IMAGENET_URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
TINY_IMAGENET_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"
GTSRB_URL = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/"
# torchvision takes an earlier training archive, which has only 26,640 of the images.
GTSRB_ARCHIVES = {
    "GTSRB_Final_Training_Images.zip": "f33fd80ac59bff73c82d25ab499e03a3",
    "GTSRB_Final_Test_Images.zip": "c7e4e6327067d32654124b0fe9e82185",
    "GTSRB_Final_Test_GT.zip": "fe31e9c9270bbcd7b84b7f21a9d9d9e5",
}
PUBLISHED_COUNTS = {"gtsrb": (39_209, 12_630), "tiny-imagenet": (100_000, 10_000)}
"""Of the sets that are a file for each picture. The others' files have checksums, or state their length."""
_FINGERPRINTS = {"gtsrb": "gtsrb final"}

Parts = tuple[list[str], Split, Split]


@dataclass(frozen=True)
class _Source:
    read: Callable[[], Parts]
    fetch: Callable[[], None]
    """Downloads the archives that are not there, and unpacks them over whatever is."""


def open_named(name: str) -> DataSet:
    classes, train, test = _digits() if name == "digits" else _downloaded(name)
    return DataSet(name, classes, train, test, lambda: _FINGERPRINTS.get(name, name))


def _digits() -> Parts:
    from sklearn.datasets import load_digits

    digits = load_digits()
    everything = array_split((digits.images * 255 / 16).round().astype(np.uint8), digits.target)
    train, test = np.split(np.random.default_rng(0).permutation(len(everything)), [DIGITS_FOR_TRAINING])
    return _numbers(10), everything.subset(train), everything.subset(test)


def _downloaded(name: str) -> Parts:
    root = cache_folder() / "data"
    root.mkdir(parents=True, exist_ok=True)
    source, unfinished = _source(name, root), root / f"{name}.unpacking"
    with FileLock(root / f"{name}.lock"):  # Clients on one machine download once.
        if not unfinished.exists():
            with suppress(Exception):  # A copy that is absent or cut short fails in many ways.
                return _complete(name, source.read())
        timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(30)  # torchvision sets none, and would hang behind a silent firewall.
        try:
            unfinished.touch()
            source.fetch()
            unfinished.unlink()
            return _complete(name, source.read())
        except Exception as error:
            raise DataError(
                f"Could not download {name} into {root}: {' '.join(str(error).split())}\n"
                "If you have a copy, give it as --data PATH (to a server, as --inspection-data PATH): "
                "a folder of pictures or an .npz file."
            ) from error
        finally:
            socket.setdefaulttimeout(timeout)


def _complete(name: str, parts: Parts) -> Parts:
    classes, train, test = parts
    counts = len(train), len(test)
    if counts != (published := PUBLISHED_COUNTS.get(name, counts)):
        raise DataError(f"it has {counts[0]} and {counts[1]} images, not {published[0]} and {published[1]}.")
    if train.labels.max() >= len(classes):
        raise DataError("its list of classes is cut short.")
    return parts


def _source(name: str, root: Path) -> _Source:
    from torchvision import datasets

    fetch = datasets.utils.download_and_extract_archive

    def fetch_gtsrb() -> None:
        for archive, md5 in GTSRB_ARCHIVES.items():
            fetch(GTSRB_URL + archive, root / "gtsrb", md5=md5)

    def fetch_mnist() -> None:
        for unpacked in root.glob("MNIST/raw/*-ubyte"):  # torchvision takes any file of the right name.
            unpacked.unlink()
        datasets.MNIST(root, download=True)

    def one_archive(kind: Any, read: Callable[[Any, Path], Parts]) -> _Source:
        return _Source(
            lambda: read(kind, root), lambda: fetch(kind.url, root, filename=kind.filename, md5=kind.tgz_md5)
        )

    return {
        "cifar10": one_archive(datasets.CIFAR10, _in_memory),
        "cifar100": one_archive(datasets.CIFAR100, _in_memory),
        "stl10": one_archive(datasets.STL10, _stl10),
        "mnist": _Source(lambda: (_numbers(10), *_in_memory(datasets.MNIST, root)[1:]), fetch_mnist),
        "gtsrb": _Source(lambda: _gtsrb(root / "gtsrb"), fetch_gtsrb),
        "tiny-imagenet": _Source(
            lambda: _tiny_imagenet(root / "tiny-imagenet-200"),
            lambda: fetch(TINY_IMAGENET_URL, root, md5=TINY_IMAGENET_MD5),
        ),
    }[name]


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _in_memory(kind: Any, root: Path) -> Parts:
    train, test = (kind(root, train=flag) for flag in (True, False))
    splits = [array_split(np.asarray(part.data), part.targets) for part in (train, test)]
    return train.classes, splits[0], splits[1]


def _stl10(kind: Any, root: Path) -> Parts:
    train, test = (kind(root, split=split) for split in ("train+unlabeled", "test"))
    splits = [array_split(part.data.transpose(0, 2, 3, 1), part.labels) for part in (train, test)]
    return train.classes, splits[0], splits[1]


def _tiny_imagenet(folder: Path) -> Parts:
    data = open_folder(folder)
    if data.test is None:
        raise DataError("it has no validation images.")
    return data.classes, data.train, data.test.labelled()


def _gtsrb(folder: Path) -> Parts:
    def split(root: Path, labels: dict[Path, int]) -> Split:
        files = PictureFiles(root, list(map(str, labels)), None, Findings())
        return Split(np.array(list(labels.values()), np.int64), files.read)

    training, testing = folder / "GTSRB/Final_Training/Images", folder / "GTSRB/Final_Test/Images"
    train = {path: int(path.parent.name) for path in sorted(training.glob("*/*.ppm"))}
    with (folder / "GT-final_test.csv").open(newline="") as table:
        test = {testing / row["Filename"]: int(row["ClassId"]) for row in csv.DictReader(table, delimiter=";")}
    present = {path: label for path, label in test.items() if path.is_file()}
    return _numbers(43), split(training, train), split(testing, present)
