"""Which class names mean the same class."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

_PADDING = re.compile(r"(?<![\d.,])0+(?=\d)")


def loose_key(name: str) -> str:
    """The same for names that differ only in letter case, zero padding or the spaces around them."""
    return _PADDING.sub("", unicodedata.normalize("NFC", name).strip().casefold())


def spellings(names: Iterable[str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for name in names:
        grouped[loose_key(name)].append(name)
    return grouped


def class_places(names: Iterable[str], classes: Sequence[str]) -> list[int | None]:
    """Where each name is in `classes`. Another spelling counts if it fits one class only: `A` and `a` may be two."""
    exact, alike = {name: place for place, name in enumerate(classes)}, spellings(classes)
    loose = {key: exact[group[0]] for key, group in alike.items() if len(group) == 1}
    return [exact.get(name, loose.get(loose_key(name))) for name in names]


def as_in(names: Iterable[str], classes: Iterable[str]) -> dict[str, str]:
    """From each name to its spelling in `classes`, or to itself."""
    distinct, known = list(set(names)), list(set(classes))
    places = class_places(distinct, known)
    return {name: name if place is None else known[place] for name, place in zip(distinct, places, strict=True)}


def in_numeric_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else -1, name))
