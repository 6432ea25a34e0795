import json
import stat

import numpy as np
import pytest
from PIL import Image

from tests.common.data.making import plant, scene, whole
from tests.support.parties import fssl


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plant(tmp_path / "site", "train/b/1.png", "train/a/3.png", "test/a/2.png", "train/a/1.png")


def test_it_reports_and_saves_in_the_order_of_class_and_name(tmp_path):
    (tmp_path / "site/train/notes.txt").write_text("notes")
    report = json.loads(fssl("data", "site", "--json", "--save", "all.npz"))
    assert report["classes"] == ["a", "b"] and report["splits"]["train"]["classes"] == {"a": 2, "b": 1}
    assert report["skipped"] == {"not in a picture format (.txt)": 1}
    saved = np.load("all.npz")
    assert saved["y"].tolist() == ["a", "a", "a", "b"]
    assert np.array_equal(saved["x"][..., 0], [whole(scene(number), 255) for number in (3, 2, 1, 0)])
    for private in ("all.npz", report["contact_sheet"]):
        assert stat.S_IMODE((tmp_path / private).stat().st_mode) == 0o600
    assert json.loads(fssl("data", "all.npz", "--json", "--size", 16))["classes"] == ["a", "b"]


def test_it_shows_the_scale():
    np.savez("deep.npz", x=[whole(scene(), 4095)])
    assert "from 0 (black) to 4095 (white)" in fssl("data", "deep.npz")
    assert "from -5 (black) to 900 (white)" in fssl("data", "deep.npz", "--window", -5, 900)
    assert "lower value first" in fssl("data", "deep.npz", "--window", 9, 5, code=2)


def test_it_replaces_only_its_own_files(tmp_path):
    plant(tmp_path, "fssl-contact-sheet.png")
    np.savez("mine.npz", x=[1])
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert "exists already" in fssl("data", "site", "--save", "mine.npz", code=3)
    for _ in range(2):
        assert "fssl-contact-sheet-2.png" in fssl("data", "site", "--save", "all.npz")
    assert "exists already" in fssl("data", "all.npz", "--save", "all.npz", code=3)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_the_contact_sheet_never_becomes_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "site/train")
    assert [json.loads(fssl("data", ".", "--json"))["pictures"] for _ in range(2)] == [3, 3]


def test_it_stops_where_a_party_would(tmp_path):
    (tmp_path / "site/test/a/torn.png").write_bytes(b"torn")
    assert "torn.png cannot be read" in fssl("data", "site", "--save", "all.npz", code=3)
    for path in tmp_path.glob("site/*/*/*.png"):
        Image.new("L", (8, 8)).save(path)
    assert "all blank" in fssl("data", "site", code=3)
    assert [path.name for path in tmp_path.iterdir()] == ["site"]
