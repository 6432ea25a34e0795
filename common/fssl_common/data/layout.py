"""Which folders are wrappers, which are splits, and which are classes."""

import re
from dataclasses import dataclass
from pathlib import Path

from fssl_common.data.classes import class_places
from fssl_common.data.listing import class_name
from fssl_common.data.tree import Folder, dangling_link

TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("test", "val", "valid", "validation", "testing", "eval")
"""In the order in which they are tried."""
_SPLIT_NAME = re.compile(
    rf"(.+[-_ ])?({'|'.join(TRAIN_WORDS + TEST_WORDS)})([-_ ]?(?:set|data|dataset|images|imgs|split|\d+))?"
)


@dataclass(frozen=True)
class Layout:
    train: Folder
    """Its subfolders are the classes."""
    tests: list[Folder]
    unused: list[Folder]
    """They hold pictures, and lie beside the splits."""
    wrappers: list[str]
    """The single folders that were passed on the way to the classes. Each could be a class with deeper folders."""


def split_words(name: str) -> set[str]:
    """Those in a name, by their first three letters, so that `val` is `validation`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return {word[:3] for word in re.findall("[a-z]+", text) if word in (*TRAIN_WORDS, *TEST_WORDS, "holdout")}


def find_layout(root: Folder) -> Layout:
    for top in _chain(root):
        if splits := _splits(top):
            train, tests = splits
            unused = [folder for folder in top.subfolders if folder is not train and folder not in tests]
            return _unwrapped(train, tests, unused)
    return _unwrapped(root, [], [])


def _chain(folder: Folder) -> list[Folder]:
    """The folder, and then each that is alone in the one before."""
    chain, seen = [folder], folder.above()
    while folder.identity not in seen and not folder.has_own_pictures and not folder.dangling:
        seen.add(folder.identity)
        inside = [entry for entry in folder.entries if isinstance(entry, Folder)]
        inside = folder.subfolders if len(inside) > 1 else inside  # That test would walk a long chain at each step.
        if len(inside) != 1:
            break
        chain.append(folder := inside[0])
    return chain


def _unwrapped(train: Folder, tests: list[Folder], unused: list[Folder]) -> Layout:
    chain = _chain(train)
    inner = chain[-1] if _has_classes(chain[-1]) and not chain[-1].has_own_pictures else train
    inner_tests = [next((f for f in _chain(test) if _share_a_class(f, inner)), test) for test in tests]
    one_class = any(_share_a_class(test, train) for test in tests) and inner_tests == tests
    if inner is train or one_class:
        return Layout(train, tests if one_class else inner_tests, unused, [])
    return Layout(inner, inner_tests, unused, [class_name(folder) for folder in chain[1:]])


def _splits(top: Folder) -> tuple[Folder, list[Folder]] | None:
    folders = [entry for entry in top.entries if isinstance(entry, Folder)]
    named = [(match, folder) for folder in folders if (match := _SPLIT_NAME.fullmatch(folder.name.lower()))]
    trains = [(match, folder) for match, folder in named if match[2] in TRAIN_WORDS]
    for match, train in sorted(trains, key=lambda pair: len(pair[0][0])):
        alike = [(m, f) for m, f in named if m[2] in TEST_WORDS and m[1] == match[1]]
        partners = [(m[2], f) for m, f in alike if m[3] == match[3] or len(trains) == 1]
        tests = [folder for _, folder in sorted(partners, key=lambda pair: TEST_WORDS.index(pair[0]))]
        alone = all(folder is train or folder in tests for folder in top.subfolders)
        if match[0] == "train":  # Among other folders of pictures, it may be the class of trains.
            is_split = bool(tests) or alone or not train.has_own_pictures or _has_classes(train)
        else:
            is_split = bool(tests) and (alone or _has_classes(_chain(train)[-1]))
        if is_split:
            if links := [path for path in top.dangling if _SPLIT_NAME.fullmatch(Path(path).name.lower())]:
                raise dangling_link(min(links))
            return train, tests
    return None


def _has_classes(folder: Folder) -> bool:
    return len(folder.subfolders) > 1


def _share_a_class(one: Folder, other: Folder) -> bool:
    names = [class_name(entry) for entry in one.entries if isinstance(entry, Folder)]
    return any(place is not None for place in class_places(names, list(map(class_name, other.subfolders))))
