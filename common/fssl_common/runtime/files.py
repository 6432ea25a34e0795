"""Files that are either whole or absent whenever the power goes, and locks on folders."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from fssl_common.errors import RunFolderError

# Each part of a run is private itself, since its folder may be one that the user made.
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700


class Busy(RunFolderError):
    pass


@contextmanager
def exclusive(lock_file: Path, busy: str) -> Iterator[None]:
    """The system drops the lock with its holder, however that one dies."""
    lock = filelock.FileLock(lock_file, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Busy(busy) from None
    try:
        yield
    finally:
        lock.release()


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
    if sys.platform != "win32":  # Which cannot open a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_json(path: Path, value: Any, mode: int = 0o666) -> None:
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode(), mode)


def cache_folder() -> Path:
    """Holds downloaded data sets, decoded pictures and pre-trained models."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fssl"
    return Path(os.environ.get("FSSL_CACHE") or default)
