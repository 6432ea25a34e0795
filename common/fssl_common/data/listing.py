"""The picture files of one split, each with the class that its folder gives it."""

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from fssl_common.data.tree import Folder, Identity, identity_of
from fssl_common.errors import DataError


@dataclass
class Listing:
    folder: Folder
    paths: list[str] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)
    """Each file's class."""
    others: list[str] = field(default_factory=list)
    """The files that are no pictures."""

    @property
    def classes(self) -> set[str]:
        return {name for name in self.names if name is not None}


def class_name(folder: Folder) -> str:
    """macOS stores an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", folder.name)


def list_classes(top: Folder) -> Listing:
    """Each folder in `top` is a class, and deeper folders belong to it."""
    entries = top.entries
    top.refuse_dangling_links()
    listing, above = Listing(top, others=list(top.others)), top.above() | {top.identity}
    homes: dict[Identity, tuple[str, Folder]] = {}
    for entry in entries:
        if isinstance(entry, str):
            listing.paths.append(entry)
            listing.names.append(None)
            continue
        name = class_name(entry)
        for found in entry.walk(set(above)):
            if isinstance(found, str):
                listing.paths.append(found)
                listing.names.append(name)
                continue
            found.refuse_dangling_links()
            listing.others += found.others
            other, home = homes.setdefault(found.identity, (name, found))
            if other != name and found.has_own_pictures:
                raise _crossing(home.path, other, found.path, name)
    _refuse_crossing_files(homes)
    return listing


def _refuse_crossing_files(homes: dict[Identity, tuple[str, Folder]]) -> None:
    for name, folder in homes.values():
        places = {os.readlink(link).rpartition(os.sep)[0]: link for link in folder.links}  # noqa: PTH115 (speed)
        for place, link in places.items():
            other, _ = homes.get(identity_of(str(Path(folder.path, place))), (name, folder))
            if other != name:
                raise _crossing(link, name, str(Path(link).readlink()), other)


def _crossing(path: str, name: str, other_path: str, other_name: str) -> DataError:
    return DataError(
        f"A link leads from one class into another: {path} in the class {name!r} is the same as "
        f"{other_path} in the class {other_name!r}. Remove the link, since a picture has only one class."
    )
