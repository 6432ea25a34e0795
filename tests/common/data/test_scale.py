import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from fssl_common.data import picture_files
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError
from tests.common.data.making import SIDE, error, plant, scene, seen, whole

SCENES = np.array([scene(number) for number in range(6)])


@pytest.fixture(params=["tiff", "npz"])
def store(request, tmp_path):
    def write(arrays):
        if request.param == "npz":
            np.savez(tmp_path / "train.npz", x=arrays)
        else:
            for number, array in enumerate(arrays):
                tifffile.imwrite(tmp_path / f"{number:03}.tif", array)
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        *((0, 2**bits - 1, "u2") for bits in (8, 10, 12, 14, 16)),
        (0, 4095, "i4"),
        (0, 2**32 - 1, "u4"),
        (-1024, 3071, "i2"),
        (-32768, 32767, "i2"),
        (0, 1, "f2"),
        (-1, 1, "f4"),
        (0, 255, "f8"),
    ],
)
def test_customary_ranges_give_the_same_pictures_as_8_bits(store, low, high, dtype):
    values = SCENES * (high - low) + low
    assert error(store((values if dtype[0] == "f" else values.round()).astype(dtype)), SCENES) <= 1


@pytest.mark.parametrize(("low", "high"), [(29000, 31000), (0, 5000), (0, 0.01), (-3, 3), (-500, -100), (0, 1e9)])
def test_other_ranges_are_stretched(store, low, high):
    pictures = seen(store((SCENES * (high - low) + low).astype("f4")))[..., 0]
    assert np.corrcoef(pictures.ravel(), SCENES.ravel())[0, 1] > 0.999 and np.ptp(pictures) > 250


def test_a_dim_picture_stays_dim_beside_a_bright_one(store):
    expected = [SCENES[0], SCENES[1] / 5]
    assert error(store(whole(np.array(expected), 4095)), expected) <= 1


@pytest.mark.parametrize(
    ("top", "dtype", "mark", "rows"),
    [
        (4095, "u2", 65535, 10),
        (4095, "i2", -32768, 10),
        (16383, "i2", -9999, 10),
        (4095, "u2", 9999, 10),
        (1, "f4", -3.4e38, 10),
        (1, "f4", np.nan, 10),
        (1, "f4", np.inf, 10),
        (1, "f4", 1.004, 1),
    ],
)
def test_marks_do_not_move_the_scale(store, top, dtype, mark, rows):
    values = (SCENES * top).astype(dtype)
    values[::2, :rows] = mark
    assert abs(seen(store(values))[:, rows:, :, 0] - SCENES[:, rows:] * 255).max() <= 1


def test_hot_pixels_do_not_move_the_scale(store):
    values = whole(SCENES, 4095)
    values[:, 0, 0] = 5000 + 9000 * np.arange(len(values))
    assert abs(seen(store(values))[:, 1:, :, 0] - SCENES[:, 1:] * 255).max() <= 1


def test_a_declared_mark_is_black_even_among_the_values(tmp_path):
    values = SCENES[0].astype("f4")
    values[:16] = 3
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "3")])
    assert error(tmp_path, [np.where(values == 3, 0, values)]) <= 1


def test_a_window_fixes_the_scale_of_deep_pictures_only(store, tmp_path):
    assert error(store(whole(SCENES, 1000)), (SCENES * 2 - 0.5).clip(0, 1), (250, 750)) <= 1
    assert error(store(whole(SCENES, 255, "u1")), SCENES, (250, 750)) == 0


def test_full_range_16_bits_are_read_as_pillow_reads_them(tmp_path):
    values = np.random.default_rng(0).integers(65536, size=(SIDE, SIDE, 3), dtype="u2")
    (tmp_path / "colour.png").write_bytes(imagecodecs.png_encode(values))
    Image.fromarray(values[..., 0]).save(tmp_path / "grey.png")
    colour, grey = seen(tmp_path)
    assert (colour == np.array(Image.open(tmp_path / "colour.png"))).all()
    assert (grey[..., 0] == (values[..., 0] / 257).round()).all()


def test_12_bit_colours_in_a_png_with_alpha(tmp_path):
    values = whole(np.dstack([SCENES[0]] * 3 + [np.ones((SIDE, SIDE))]), 4095)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    assert error(tmp_path, SCENES[:1]) <= 1


def test_the_scale_costs_a_limited_sample_and_ignores_which_pictures_are_read(tmp_path, monkeypatch):
    for number in range(30):
        Image.fromarray(whole(scene(number), 5000 + 20 * number)).save(tmp_path / f"{number}.png")
    plant(tmp_path, *(f"plain{number}.png" for number in range(10)))
    opened, read = [], picture_files.read_picture
    monkeypatch.setattr(picture_files, "SAMPLED_PICTURES", 5)
    monkeypatch.setattr(picture_files, "read_picture", lambda *place: opened.append(place) or read(*place))
    alone = open_data(str(tmp_path)).train.load(SIDE, np.array([17])).images[0]
    assert len(opened) == 6
    assert (open_data(str(tmp_path)).train.load(SIDE).images[17] == alone).all()


def test_pictures_that_are_all_blank_are_refused(store):
    with pytest.raises(DataError, match="all blank"):
        seen(store(np.zeros((4, SIDE, SIDE), "u2")))
    with pytest.raises(DataError, match=r"all blank.*model\.window"):
        seen(store(whole(SCENES, 4095)), (5000, 6000))
    assert len(seen(store(whole(SCENES * (np.arange(6) == 3)[:, None, None], 4095)))) == 6


@pytest.mark.parametrize("mark", [-1, -99, 255])
def test_a_small_no_data_mark_in_one_picture_moves_no_other(store, mark):
    values = SCENES.astype("f4")
    values[0, 0] = mark
    assert abs(seen(store(values))[1:, ..., 0] - whole(SCENES[1:], 255, int)).max() <= 1


def test_a_stray_picture_that_darkens_the_others_is_pointed_out(store, caplog):
    seen(store(np.concatenate([whole(SCENES, 4095), whole(SCENES[:1], 65535)])))
    assert "A few pictures set the scale" in caplog.text


def test_an_imagej_stack_with_one_header_and_deep_colour_in_jpeg_2000(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", whole(SCENES, 4095), imagej=True, truncate=True)
    assert error(tmp_path / "stack.tif", SCENES) <= 1
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(np.dstack([whole(SCENES[0], 4095)] * 3), level=0))
    assert error(tmp_path / "a.jp2", SCENES[:1]) <= 1
