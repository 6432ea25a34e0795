import io
import threading
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from fssl_common.data import decoders, picture_files
from fssl_common.data.images import UNLABELLED
from fssl_common.data.sources import open_data
from fssl_common.data.streams import Stream
from fssl_common.errors import DataError, SettingsError

RED = (200, 30, 30)


def save(path, picture=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.new("RGB", (9, 7), RED)).save(path, **options)


def pixels(source):
    return open_data(str(source)).train.load(16).images.permute(0, 2, 3, 1).numpy().astype(int)


@pytest.mark.parametrize(
    ("name", "picture", "colour"),
    [
        ("big.JPG", Image.new("RGB", (300, 40), RED), RED),
        ("grey.png", Image.new("L", (5, 5), 90), (90, 90, 90)),
        ("palette.gif", Image.new("RGB", (8, 8), RED).quantize(), RED),
        ("solid.png", Image.new("RGBA", (8, 8), (*RED, 255)), RED),
        ("clear.png", Image.new("RGBA", (8, 8), (*RED, 0)), (255, 255, 255)),
        ("print.jpeg", Image.new("RGB", (8, 8), RED).convert("CMYK"), RED),
        ("deep.png", Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), (90, 90, 90)),
        ("deep.tiff", Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), (90, 90, 90)),
        ("float.tif", Image.fromarray(np.full((8, 8), 90 / 255, np.float32)), (90, 90, 90)),
        ("größe 写真.webp", Image.new("RGB", (8, 8), RED), RED),
    ],
)
def test_pictures_load_as_a_person_sees_them(tmp_path, name, picture, colour):
    save(tmp_path / name, picture)
    for litter in (".DS_Store", "._x.jpg", "Thumbs.db", "notes.txt", "__MACOSX/y.jpg"):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_text("not a picture")
    (loaded,) = pixels(tmp_path)
    assert abs(loaded - colour).max() <= 4


def test_exif_rotation_is_applied(tmp_path):
    picture, exif = Image.new("RGB", (32, 32)), Image.Exif()
    picture.paste("white", (0, 0, 16, 32))
    exif[0x0112] = 6  # Turn clockwise: the left half becomes the top.
    save(tmp_path / "phone.jpg", picture, exif=exif)
    (loaded,) = pixels(tmp_path)
    assert loaded[:6].min() > 240 and loaded[10:].max() < 15


@pytest.mark.parametrize("keep", [0, 10, 700])
def test_a_corrupt_picture_is_named(tmp_path, keep):
    buffer = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(buffer, "JPEG")
    (tmp_path / "torn.jpg").write_bytes(buffer.getvalue()[:keep])
    with pytest.raises(DataError, match=r"torn\.jpg cannot be read"):
        pixels(tmp_path)


def test_photos_that_threads_decode_keep_their_order_and_each_torn_one_is_named(tmp_path):
    for number in range(12):
        save(tmp_path / f"{number:02}.bmp", Image.new("RGB", (200, 200), (20 * number, 0, 0)))
    assert pixels(tmp_path)[:, 0, 0, 0].tolist() == list(range(0, 240, 20))
    for name in ("03.bmp", "07.bmp"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:60_000])
    with pytest.raises(DataError, match=r"03\.bmp cannot be read.*\n.*07\.bmp cannot be read"):
        pixels(tmp_path)


def test_large_pictures_are_decoded_in_turn_and_a_stream_keeps_to_its_own_threads(tmp_path, monkeypatch):
    def watched(picture, size):
        threads.setdefault(picture.width, set()).add(threading.current_thread())
        return to_pixels(picture, size)

    threads, to_pixels = {}, picture_files.to_pixels
    monkeypatch.setattr(picture_files, "to_pixels", watched)
    monkeypatch.setattr(decoders, "usable_cores", lambda: 8)
    monkeypatch.setattr(decoders, "MAX_PIXELS", 8 * 200 * 200)
    for number in range(12):
        save(tmp_path / f"{number:02}.bmp", Image.new("RGB", (200 + number % 2, 200), (20 * number, 0, 0)))
    assert pixels(tmp_path)[:, 0, 0, 0].tolist() == list(range(0, 240, 20))
    assert threads[201] == {threading.current_thread()} and threads[200] - threads[201]
    threads.clear()
    list(Stream(open_data(str(tmp_path)).train, 16).in_batches([torch.arange(12)]))
    assert len(threads[200] | threads[201]) == 1


def test_labels_follow_class_names_where_the_test_folder_lacks_one(tmp_path):
    accented = unicodedata.normalize("NFD", "élan")
    for name in ("Train/cat/1.png", "Train/dog/deep/2.png", "Train/élan/3.png", "Train/4.png"):
        save(tmp_path / name)
    for name in ("test/dog/5.png", f"test/{accented}/6.png"):
        save(tmp_path / name)
    (tmp_path / "Train/dog/loop").symlink_to(tmp_path / "Train")
    data = open_data(str(tmp_path))
    assert data.classes == ["cat", "dog", "élan"]
    assert data.train.labels.tolist() == [UNLABELLED, 0, 1, 2] and data.test.labels.tolist() == [1, 2]
    with pytest.raises(SettingsError, match="Did you mean 'dog'"):
        data.label_of("dogs")


def test_a_number_finds_a_padded_class_folder(tmp_path):
    for name in ("00003", "00012"):
        save(tmp_path / name / "1.png")
    assert open_data(str(tmp_path)).label_of("12") == 1


def test_the_fingerprint_notices_a_changed_file(tmp_path):
    save(tmp_path / "1.png")
    before = open_data(str(tmp_path)).fingerprint()
    save(tmp_path / "1.png", Image.new("L", (50, 50)))
    assert open_data(str(tmp_path)).fingerprint() != before


def test_npz_files(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
    np.savez(tmp_path / "train.npz", x=images, y=np.array([[10], [2], [7]]))
    np.savez(tmp_path / "test.npz", x=images[:1], y=np.array([[10]]))
    np.savez(tmp_path / "floats.npz", x=images.transpose(0, 3, 1, 2) / 255)
    data = open_data(str(tmp_path))
    assert data.classes == ["2", "7", "10"] and data.test.labels.tolist() == [2]
    assert (pixels(tmp_path) == images).all() and (pixels(tmp_path / "floats.npz") == images).all()


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"images": np.zeros(3)}, "lacks the array 'x'"),
        ({"x": np.zeros((3, 5))}, "must hold images"),
        ({"x": np.full((3, 5, 5), np.nan)}, "pixel values"),
        ({"x": np.zeros((3, 5, 5)), "y": np.zeros(2)}, "3 images in `x`, but 2 labels"),
        ({"x": np.array([{}], object)}, "cannot be read"),
    ],
)
def test_bad_npz_files_are_explained(tmp_path, arrays, complaint):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(DataError, match=complaint):
        open_data(str(tmp_path / "bad.npz"))


def test_missing_and_empty_sources(tmp_path):
    with pytest.raises(DataError, match="no file or folder"):
        open_data("cifar11")
    with pytest.raises(DataError, match="holds no pictures"):
        open_data(str(tmp_path))
