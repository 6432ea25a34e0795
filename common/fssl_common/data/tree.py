"""The files under a folder, in the order of their names."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fssl_common.data.formats import is_picture_file
from fssl_common.errors import DataError

CONTACT_SHEET = "fssl-contact-sheet"
_LITTER = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_DOCUMENTS = (".txt", ".md", ".json", ".xml", ".yaml", ".yml", ".log", ".pdf", ".py", ".zip")

Identity = tuple[int, int]


class Folder:
    """It is read once, when first asked."""

    def __init__(self, path: str, parent: "Folder | None" = None) -> None:
        self.path, self.parent = path, parent
        self.name = os.path.basename(path)  # noqa: PTH119 (pathlib is slow on long paths)
        self.links: list[str] = []
        """The paths of its files that are links, once `entries` is read."""
        self.dangling: list[str] = []
        self.others: list[str] = []

    @cached_property
    def identity(self) -> Identity:
        return identity_of(self.path)

    @cached_property
    def entries(self) -> "list[str | Folder]":
        """Its folders, and the paths of its picture files."""
        found: dict[str, str | Folder] = {}
        with os.scandir(self.path) as entries:
            for entry in entries:
                if entry.name.startswith((".", CONTACT_SHEET)) or entry.name.lower() in _LITTER:
                    continue
                if _is_broken_link(entry):
                    (self.others if entry.name.lower().endswith(_DOCUMENTS) else self.dangling).append(entry.path)
                elif entry.is_dir():
                    found[entry.path] = Folder(entry.path, self)
                elif entry.is_file() and is_picture_file(entry.path):
                    found[entry.path] = entry.path
                    if entry.is_symlink():
                        self.links.append(entry.path)
                else:
                    self.others.append(entry.path)
        return [found[path] for path in sorted(found)]

    @cached_property
    def has_own_pictures(self) -> bool:
        return any(isinstance(entry, str) for entry in self.entries)

    @cached_property
    def subfolders(self) -> "list[Folder]":
        """Those with pictures somewhere in them."""
        return [entry for entry in self.entries if isinstance(entry, Folder) and entry.holds_pictures]

    @cached_property
    def holds_pictures(self) -> bool:
        """A dangling link may stand for some, and so may a folder that cannot be read."""
        with suppress(PermissionError):
            return any(isinstance(entry, str) or entry.dangling for entry in self.walk(self.above()))
        return True

    def above(self) -> set[Identity]:
        """A link to one of these leads back up the tree."""
        found, folder = set(), self
        while folder.parent:
            folder = folder.parent
            found.add(folder.identity)
        return found

    def walk(self, seen: set[Identity]) -> "Iterator[str | Folder]":
        """Itself and all that is under it, without the folders in `seen`, to which it adds."""
        pending: list[Iterator[str | Folder]] = [iter([self])]
        while pending:
            for entry in pending[-1]:
                if isinstance(entry, str):
                    yield entry
                elif entry.identity not in seen:
                    seen.add(entry.identity)
                    pending.append(iter(entry.entries))
                    yield entry
                    break
            else:
                pending.pop()

    def refuse_dangling_links(self) -> None:
        if self.dangling:
            raise dangling_link(min(self.dangling))


def dangling_link(path: str) -> DataError:
    return DataError(
        f"{path} is a dangling link: it leads to {Path(path).readlink()}, which is not there. "
        "Mount the disk that it points to, or remove the link."
    )


def identity_of(path: str) -> Identity:
    try:
        status = os.stat(path)  # noqa: PTH116 (pathlib is slow on long paths)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise DataError(f"The folders in {path[:80]}... are nested too deeply for this system to open.") from error
    return status.st_dev, status.st_ino


def _is_broken_link(entry: os.DirEntry[str]) -> bool:
    try:
        if entry.is_symlink():
            entry.stat()
    except OSError:
        return True
    return False
