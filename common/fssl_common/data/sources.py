"""From what a user gives as --data to a data set."""

from pathlib import Path

from fssl_common.data.arrays import open_npz
from fssl_common.data.folders import open_folder
from fssl_common.data.images import DataSet
from fssl_common.data.named import open_named
from fssl_common.errors import DataError
from fssl_common.settings.plan import DATA_SET_NAMES


def existing_path(source: str) -> Path:
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise DataError(f"{source!r} is no file or folder, nor one of: {', '.join(DATA_SET_NAMES)}.")
    return path


def open_data(source: str) -> DataSet:
    """A name, a folder of pictures, a folder with train.npz and test.npz, or one .npz file."""
    if source in DATA_SET_NAMES:
        return open_named(source)
    path = existing_path(source)
    if path.is_file():
        return open_npz(path)
    if (path / "train.npz").is_file():
        return open_npz(path / "train.npz", path / "test.npz" if (path / "test.npz").is_file() else None)
    return open_folder(path)
