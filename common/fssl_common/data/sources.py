"""From what a user gives as --data to a data set."""

from pathlib import Path

from fssl_common.data.arrays import open_npz
from fssl_common.data.cache import remove_stale_copies
from fssl_common.data.folders import open_file, open_folder
from fssl_common.data.formats import is_picture_file
from fssl_common.data.images import DataSet
from fssl_common.data.named import open_named
from fssl_common.data.scale import Window
from fssl_common.data.tree import dangling_link
from fssl_common.errors import DataError
from fssl_common.settings.plan import DATA_SET_NAMES


def existing_path(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_symlink() and not path.exists():
        raise dangling_link(str(path))
    if not source or not path.exists():
        raise DataError(f"{source!r} is no file or folder, nor one of: {', '.join(DATA_SET_NAMES)}.")
    return path


def open_data(source: str, window: Window | None = None) -> DataSet:
    """A name, a folder of pictures, a folder with train.npz and test.npz, one .npz file, or one volume.

    `window` fixes the values that are black and white in pictures of more than 8 bits.
    """
    remove_stale_copies()
    if source in DATA_SET_NAMES:
        return open_named(source)
    path = existing_path(source)
    if path.is_file():
        return open_file(path, window) if is_picture_file(str(path)) else open_npz(path, window=window)
    if (path / "train.npz").is_file():
        return open_npz(path / "train.npz", path / "test.npz" if (path / "test.npz").is_file() else None, window)
    return open_folder(path, window)
