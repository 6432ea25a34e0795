import os
import sqlite3
import stat

import numpy as np
import pytest
from PIL import Image

from fssl_common.data import folders
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError


def paint(path, grey, age=1000):
    Image.new("RGB", (8, 8), (grey,) * 3).save(path)
    os.utime(path, (age, age))


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    monkeypatch.setenv("FSSL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "pictures").mkdir()
    for number in range(6):
        paint(tmp_path / f"pictures/{number}.bmp", number)
    return tmp_path / "pictures"


@pytest.fixture
def decoded(monkeypatch):
    names, decode = [], folders.open_picture
    monkeypatch.setattr(folders, "open_picture", lambda path: names.append(path.stem) or decode(path))
    return names


def greys(folder, indices=None, size=16):
    chosen = None if indices is None else np.array(indices)
    return open_data(str(folder)).train.load(size, chosen).images[:, 0, 0, 0].tolist()


def database(pictures):
    (file,) = pictures.parent.glob("cache/decoded/*")
    return file


def test_only_the_shard_is_decoded_and_only_once_for_each_size(pictures, decoded):
    assert greys(pictures, [4, 1]) == greys(pictures, [4, 1]) == [4, 1] and decoded == ["4", "1"]
    assert greys(pictures, [1, 2]) == [1, 2] and greys(pictures, [2], size=20) == [2]
    assert decoded == ["4", "1", "2", "2"]
    assert stat.S_IMODE(database(pictures).parent.stat().st_mode) == 0o700


def test_a_change_is_noticed_even_at_the_same_size_and_time(pictures):
    before = greys(pictures), open_data(str(pictures)).fingerprint()
    paint(pictures / "3.bmp", 200)
    assert greys(pictures) == [0, 1, 2, 200, 4, 5] != before[0]
    assert open_data(str(pictures)).fingerprint() != before[1]
    (pictures / "3.bmp").write_bytes(b"broken")
    with pytest.raises(DataError, match=r"3\.bmp cannot be read"):
        greys(pictures)


def test_a_deleted_picture_leaves_the_cache(pictures):
    paint(pictures / "0.bmp", 123)
    greys(pictures)
    assert bytes([123]) * 500 in database(pictures).read_bytes()
    (pictures / "0.bmp").unlink()
    assert greys(pictures) == [1, 2, 3, 4, 5]
    assert bytes([123]) * 500 not in database(pictures).read_bytes()


def test_a_damaged_or_unwritable_cache_only_warns(pictures, monkeypatch, caplog):
    greys(pictures)
    database(pictures).write_bytes(b"no database" * 100)
    assert greys(pictures) == list(range(6))
    assert greys(pictures) == list(range(6))
    monkeypatch.setenv("FSSL_CACHE", str(pictures / "0.bmp"))
    assert greys(pictures) == list(range(6))
    assert caplog.text.count("Going on without the cache") == 2


def test_a_cache_that_fails_halfway_loses_no_picture(pictures):
    greys(pictures, [0, 1])
    with sqlite3.connect(database(pictures)) as connection:
        connection.execute("CREATE TRIGGER full BEFORE INSERT ON results BEGIN SELECT RAISE(FAIL, 'full'); END")
    connection.close()
    assert greys(pictures) == list(range(6))


def test_it_can_be_turned_off(pictures, monkeypatch):
    monkeypatch.setenv("FSSL_CACHE_IMAGES", "0")
    assert greys(pictures) == list(range(6)) and not (pictures.parent / "cache").exists()
