"""Files that are either whole or absent, whenever the power goes."""

import json
import os
from pathlib import Path
from typing import Any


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
