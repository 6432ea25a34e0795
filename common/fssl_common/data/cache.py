"""What was worked out from a folder's files, kept until they change. It is private to the user."""

import hashlib
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from fssl_common.runtime.files import cache_folder

log = logging.getLogger(__name__)

BYTES_PER_COMMIT = 16 << 20
LOCK_SECONDS = 60
DECODER = f"{version('fssl')} {version('pillow')}"
# A file system's clock is coarse: a file this fresh could change again under the same time.
SETTLING_SECONDS = 2

_Row = tuple[bytes, str, str, bytes]


class FileCache:
    """Several processes may share it. If it cannot be used, the work is done without it."""

    def __init__(self, root: Path, paths: Collection[str]) -> None:
        """`paths` are all the files that `root` has now."""
        name = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:20]
        self._file = cache_folder() / "decoded" / f"{name}.sqlite"
        self._prefix, self._paths = len(str(root)), paths
        self._usable = os.environ.get("FSSL_CACHE_IMAGES", "1") == "1"
        self._tidied = False

    def through(self, kind: str, paths: Iterable[str], work: Callable[[str], bytes]) -> Iterator[bytes]:
        """`work(path)` for each path in turn. An empty result is not kept."""
        remaining = list(paths)[::-1]
        try:
            if self._usable:
                with closing(self._open()) as database:
                    yield from self._through(database, kind, remaining, work)
        except sqlite3.Error as error:
            self._give_up(error)
        yield from map(work, reversed(remaining))

    def _through(
        self, database: sqlite3.Connection, kind: str, remaining: list[str], work: Callable[[str], bytes]
    ) -> Iterator[bytes]:
        """Takes each path off `remaining` once it is answered."""
        fresh: list[_Row] = []
        while remaining:
            key = (self._key(remaining[-1]), kind, _stamp(remaining[-1]))
            found = database.execute("SELECT value FROM results WHERE (path, kind, stamp) = (?, ?, ?)", key).fetchall()
            value = found[0][0] if found else work(remaining[-1])
            if value and key[2] and not found:
                fresh.append((*key, value))
            if fresh and (len(remaining) == 1 or len(fresh) * len(value) > BYTES_PER_COMMIT):
                with database:
                    database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", fresh)
                fresh.clear()
            remaining.pop()
            yield value

    def _open(self) -> sqlite3.Connection:
        try:
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise sqlite3.OperationalError(error.strerror) from error
        database = sqlite3.connect(self._file, LOCK_SECONDS)
        database.execute("PRAGMA secure_delete = ON")
        if not self._tidied:  # The picture of a file that was deleted must go too.
            database.execute("CREATE TABLE IF NOT EXISTS results (path, kind, stamp, value, PRIMARY KEY (path, kind))")
            kept = {path for (path,) in database.execute("SELECT path FROM results")}
            gone = [(path,) for path in kept - set(map(self._key, self._paths))]
            with database:
                database.executemany("DELETE FROM results WHERE path = ?", gone)
            self._tidied = True
        return database

    def _key(self, path: str) -> bytes:
        return os.fsencode(path[self._prefix :])

    def _give_up(self, error: Exception) -> None:
        log.warning("Going on without the cache %s: %s.", self._file, error)
        self._usable = False
        if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            self._file.unlink(missing_ok=True)


def _stamp(path: str) -> str:
    """Changes with the file, also where its time is put back. Empty where that is not certain."""
    try:
        status = os.stat(path)  # noqa: PTH116 (pathlib is slow on 50,000 files)
    except OSError:
        return ""
    settled = abs(time.time() - status.st_mtime) > SETTLING_SECONDS
    return f"{DECODER} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}" if settled else ""
