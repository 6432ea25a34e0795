"""What was worked out from a folder's files, kept until they change. Only with FSSL_CACHE_IMAGES=1."""

import hashlib
import logging
import os
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from fssl_common.runtime.files import cache_folder

log = logging.getLogger(__name__)

LOCK_SECONDS = 60
# A file system's clock is coarse: a file this fresh could change again under the same time.
SETTLING_SECONDS = 2
_TABLES = """
    CREATE TABLE IF NOT EXISTS source (root PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS results (path, kind, frame, stamp, value, PRIMARY KEY (path, kind, frame));
"""


def remove_stale_copies() -> None:
    """Those whose folder is gone, and those that were made unasked: they do not record their folder."""
    folder = cache_folder() / "decoded"
    for file in folder.glob("*.sqlite*"):
        _remove(file, "an earlier version made them unasked")
    for file in folder.glob("*.db"):
        with suppress(sqlite3.Error), closing(sqlite3.connect(file, 0)) as database:
            roots = [os.fsdecode(root) for (root,) in database.execute("SELECT root FROM source")]
            database.close()
            if roots and not os.path.exists(roots[0]):  # noqa: PTH110 (it raises no error)
                _remove(file, f"{roots[0]} is gone")


def _remove(file: Path, reason: str) -> None:
    try:
        file.unlink()
        log.warning("Removed the copies of pictures in %s, since %s.", file, reason)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        log.warning("%s holds copies of pictures, and cannot be removed: %s.", file, error.strerror)


class FileCache:
    """Several threads and processes may share it. If it cannot be used, the work is done without it."""

    def __init__(self, root: Path, paths: Collection[str]) -> None:
        """`paths` are all the files that `root` has now."""
        self._root, self._prefix = os.fsencode(root.resolve()), len(str(root))
        self._file = cache_folder() / "decoded" / f"{hashlib.sha256(self._root).hexdigest()[:20]}.db"
        self.usable = os.environ.get("FSSL_CACHE_IMAGES") == "1"
        if self.usable:
            with self.guarded():
                self._prepare(paths)
        elif os.path.exists(self._file):  # noqa: PTH110 (it raises no error)
            _remove(self._file, "FSSL_CACHE_IMAGES is not 1")

    @contextmanager
    def opened(self, kind: str) -> Iterator["Results"]:
        """For one thread. What is put is written at the end."""
        with ExitStack() as stack:
            database = None
            if self.usable:
                with self.guarded():
                    database = stack.enter_context(closing(self._connect()))
            results = Results(self, database, kind)
            yield results
            if database and self.usable and results.fresh:
                with self.guarded(), database:
                    database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?)", results.fresh)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            log.warning("Going on without the cache %s: %s.", self._file, error)
            self.usable = False
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                self._file.unlink(missing_ok=True)

    def key(self, path: str) -> bytes:
        return os.fsencode(path[self._prefix :])

    def _connect(self) -> sqlite3.Connection:
        self._file.touch(0o600)
        database = sqlite3.connect(self._file, LOCK_SECONDS)
        database.execute("PRAGMA secure_delete = ON")
        return database

    def _prepare(self, paths: Collection[str]) -> None:
        """The picture of a file that was deleted must go too."""
        self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with closing(self._connect()) as database, database:
            database.executescript(_TABLES)
            kept = {path for (path,) in database.execute("SELECT path FROM results")}
            database.execute("INSERT OR IGNORE INTO source VALUES (?)", (self._root,))
            database.executemany("DELETE FROM results WHERE path = ?", zip(kept - set(map(self.key, paths))))


class Results:
    """The results of one kind of work."""

    def __init__(self, owner: FileCache, database: sqlite3.Connection | None, kind: str) -> None:
        self._owner, self._database, self._kind = owner, database, kind
        self._stamps: dict[str, str] = {}
        self.fresh: list[tuple[bytes, str, int, str, bytes]] = []

    @property
    def usable(self) -> bool:
        return self._owner.usable

    def get(self, path: str, frame: int = 0) -> bytes | None:
        if self._database and self.usable:
            stamp = self._stamps[path] = _stamp(path)
            with self._owner.guarded():
                key = self._owner.key(path), self._kind, frame, stamp
                query = "SELECT value FROM results WHERE (path, kind, frame, stamp) = (?, ?, ?, ?)"
                for (value,) in self._database.execute(query, key).fetchall():
                    return bytes(value)
        return None

    def put(self, path: str, value: bytes, frame: int = 0) -> None:
        """For the file as it was at its `get`: it may have changed during the work."""
        if stamp := self._stamps.get(path):
            self.fresh.append((self._owner.key(path), self._kind, frame, stamp, value))


@cache
def _decoders() -> str:
    return " ".join(map(version, ("fssl", "pillow", "tifffile", "imagecodecs", "pydicom", "nibabel")))


def _stamp(path: str) -> str:
    """Changes with the file, also where its time is put back. Empty where that is not certain."""
    try:
        status = os.stat(path)  # noqa: PTH116 (pathlib is slow on 50,000 files)
    except OSError:
        return ""
    if abs(time.time() - status.st_mtime) <= SETTLING_SECONDS:
        return ""
    return f"{_decoders()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
