"""Public data sets: scikit-learn's digits, which need no download, and torchvision's."""

import fcntl
import http.client
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fssl_common.data.arrays import array_split
from fssl_common.data.cache import FileCache
from fssl_common.data.folders import file_split, open_folder
from fssl_common.data.images import DataSet, Split
from fssl_common.errors import DataError
from fssl_common.runtime.files import cache_folder

DIGITS_FOR_TRAINING = 1400
TINY_IMAGENET_URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
TINY_IMAGENET_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"

Parts = tuple[list[str], Split, Split]


def open_named(name: str) -> DataSet:
    classes, train, test = _digits() if name == "digits" else _downloaded(name)
    return DataSet(name, classes, train, test, lambda: name)


def _digits() -> Parts:
    from sklearn.datasets import load_digits

    digits = load_digits()
    everything = array_split((digits.images * 255 / 16).round().astype(np.uint8), digits.target)
    train, test = np.split(np.random.default_rng(0).permutation(len(everything)), [DIGITS_FOR_TRAINING])
    return _numbers(10), everything.subset(train), everything.subset(test)


def _downloaded(name: str) -> Parts:
    from torchvision import datasets

    root = cache_folder() / "data"
    root.mkdir(parents=True, exist_ok=True)
    readers: dict[str, Callable[[], Parts]] = {
        "cifar10": lambda: _in_memory(datasets.CIFAR10, root),
        "cifar100": lambda: _in_memory(datasets.CIFAR100, root),
        "mnist": lambda: (_numbers(10), *_in_memory(datasets.MNIST, root)[1:]),
        "stl10": lambda: _stl10(datasets.STL10, root),
        "gtsrb": lambda: _gtsrb(datasets.GTSRB, root),
        "tiny-imagenet": lambda: _tiny_imagenet(datasets.utils.download_and_extract_archive, root),
    }
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)  # torchvision sets none, and would hang behind a silent firewall.
    try:
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Clients on one machine download once.
            return readers[name]()
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise DataError(
            f"Could not download {name} into {root}: {' '.join(str(error).split())}\n"
            "If you have a copy, give it as --data PATH (to a server, as --inspection-data PATH): "
            "a folder of pictures or an .npz file."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _in_memory(source: Any, root: Path) -> Parts:
    train, test = (source(root, train=flag, download=True) for flag in (True, False))
    splits = [array_split(np.asarray(part.data), part.targets) for part in (train, test)]
    return train.classes, splits[0], splits[1]


def _stl10(source: Any, root: Path) -> Parts:
    train, test = (source(root, split=split, download=True) for split in ("train+unlabeled", "test"))
    splits = [array_split(part.data.transpose(0, 2, 3, 1), part.labels) for part in (train, test)]
    return train.classes, splits[0], splits[1]


def _tiny_imagenet(fetch: Any, root: Path) -> Parts:
    folder, unpacking = root / "tiny-imagenet-200", root / "unpacking"
    if not folder.exists():
        fetch(TINY_IMAGENET_URL, root, unpacking, md5=TINY_IMAGENET_MD5)
        (unpacking / folder.name).rename(folder)  # An interrupted unpacking must not pass for the data.
    data = open_folder(folder)
    assert data.test is not None
    return data.classes, data.train, data.test


def _gtsrb(source: Any, root: Path) -> Parts:
    def split(name: str) -> Split:
        # torchvision offers no public way to the labels short of decoding every picture.
        paths, labels = zip(*source(root, split=name, download=True)._samples, strict=True)
        return file_split(paths, labels, FileCache(Path(os.path.commonpath(paths)), paths))

    return _numbers(43), split("train"), split("test")
