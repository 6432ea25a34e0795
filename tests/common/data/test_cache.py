import os
import shutil
import sqlite3
import stat
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fssl_common.data import picture_files
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError
from tests.support.parties import random_images


def paint(path, grey, age=1000):
    picture = Image.new("RGB", (8, 8), (grey,) * 3)
    picture.putpixel((7, 7), (255, 0, 0))
    picture.save(path)
    os.utime(path, (age, age))


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    monkeypatch.setenv("FSSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FSSL_CACHE_IMAGES", "1")
    (tmp_path / "pictures").mkdir()
    for number in range(6):
        paint(tmp_path / f"pictures/{number}.bmp", number)
    return tmp_path / "pictures"


@pytest.fixture
def decoded(monkeypatch):
    names, decode = [], picture_files.read_picture
    monkeypatch.setattr(picture_files, "read_picture", lambda path, _: names.append(Path(path).stem) or decode(path))
    return names


def greys(folder, indices=None, size=16):
    chosen = None if indices is None else np.array(indices)
    return open_data(str(folder)).train.load(size, chosen).images[:, 0, 0, 0].tolist()


def database(pictures):
    (file,) = pictures.parent.glob("cache/decoded/*")
    return file


def test_only_the_shard_is_decoded_and_only_once_for_each_size(pictures, decoded):
    assert greys(pictures, [4, 1]) == greys(pictures, [4, 1]) == [4, 1] and decoded == ["1", "4"]
    assert greys(pictures, [1, 2]) == [1, 2] and greys(pictures, [2], size=20) == [2]
    assert decoded == ["1", "4", "2", "2"]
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
    assert bytes([123]) * 100 in database(pictures).read_bytes()
    (pictures / "0.bmp").unlink()
    assert greys(pictures) == [1, 2, 3, 4, 5]
    assert bytes([123]) * 100 not in database(pictures).read_bytes()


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


def test_no_copy_is_made_unasked(pictures, monkeypatch):
    monkeypatch.delenv("FSSL_CACHE_IMAGES")
    assert greys(pictures) == list(range(6)) and open_data(str(pictures)).fingerprint()
    assert not (pictures.parent / "cache").exists()


def test_copies_go_once_they_are_no_longer_asked_for(pictures, monkeypatch):
    greys(pictures)
    file = database(pictures)
    monkeypatch.delenv("FSSL_CACHE_IMAGES")
    assert greys(pictures) == list(range(6)) and not file.exists()


def test_copies_of_a_deleted_folder_and_of_an_earlier_version_go_when_any_data_is_opened(pictures, caplog):
    greys(pictures)
    file, other = database(pictures), random_images(pictures.parent / "other.npz")
    file.with_name("0123456789abcdef0123.sqlite").write_bytes(b"pixels")
    open_data(str(other))
    assert database(pictures) == file and "an earlier version" in caplog.text
    shutil.rmtree(pictures)
    open_data(str(other))
    assert not file.exists() and "is gone" in caplog.text


def test_a_copy_follows_the_scale(pictures):
    def add(name, top):
        Image.fromarray(np.linspace(top, 0, 256).astype("u2").reshape(16, 16)).save(pictures / name)
        os.utime(pictures / name, (1000, 1000))

    add("a.png", 1023)
    assert greys(pictures, [6]) == greys(pictures, [6]) == [255]
    add("b.png", 4095)
    assert greys(pictures, [6]) == [64]
    assert open_data(str(pictures), (0, 2046)).train.load(16).images[6, 0, 0, 0] == 128
