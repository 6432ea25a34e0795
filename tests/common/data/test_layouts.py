import hashlib
import os
from pathlib import Path

import numpy as np
import pytest

from fssl_common.data.sources import open_data
from fssl_common.errors import DataError
from tests.common.data.making import plant


def opened(root, paths):
    plant(root, *(f"{path}.png" for path in paths.split()))
    return open_data(str(root))


def names(data):
    """Of the training and the test pictures' classes, with - for none."""
    splits = (split.labels if split else [] for split in (data.train, data.test))
    return tuple(" ".join([*data.classes, "-"][label] for label in labels) for labels in splits)


@pytest.mark.parametrize(
    ("paths", "train", "test"),
    [
        ("images/a/1 images/b/1", "a b", ""),
        ("x/y/a/1 x/y/b/deep/1", "a b", ""),
        ("set/train/a/1 set/train/b/1 set/val/b/1", "a b", "b"),
        ("Training/a/1 Training/b/1 Testing/b/1", "a b", "b"),
        ("seg_train/seg_train/a/1 seg_train/seg_train/b/1 seg_test/seg_test/a/1 seg_pred/1", "a b", "a"),
        ("train/images/a/1 train/images/b/1 test/b/1", "a b", "b"),
        ("train/cat/1 train/dog/1 test/Cat/1 test/DOG/1", "cat dog", "cat dog"),
        ("train/001/1 train/c_02/1 test/1/1 test/C_2/1", "001 c_02", "001 c_02"),
        ("train/0.05/1 train/0.5/1 test/0.5/1", "0.05 0.5", "0.5"),
        ("bus/1 car/1 train/1", "bus car train", ""),
        ("bullet_train/1 cat/1 test_tube/1", "bullet_train cat test_tube", ""),
        ("resting/1 testing/1 training/1", "resting testing training", ""),
        ("train/a/1 train/b/1 extra/1", "a b", ""),
        ("train/1 test/1", "-", "-"),
        ("cat/1 cat/2", "cat cat", ""),
        ("cat/images/1", "cat", ""),
        ("train/cat/p1/1 train/cat/p2/1 test/cat/p3/1", "cat cat", "cat"),
    ],
)
def test_layouts(tmp_path, paths, train, test):
    assert names(opened(tmp_path, paths)) == (train, test)


def test_a_folder_without_pictures_does_not_hide_a_wrapper(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/notes.txt").write_text("notes")
    assert opened(tmp_path, "images/a/1 images/b/1").classes == ["a", "b"]


def test_a_site_with_one_class_and_a_folder_for_each_patient(tmp_path):
    data = opened(tmp_path, "Sick/p1/1 Sick/p2/1")
    assert not data.classes_outside(["well", "sick"])
    assert data.with_classes(["well", "sick"]).train.labels.tolist() == [1, 1]


def test_letters_that_differ_in_case_stay_apart(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((3, 4, 4), "u1"), y=["A", "a", "B"])
    assert open_data(str(tmp_path / "a.npz")).with_classes(["a", "A", "b"]).train.labels.tolist() == [1, 0, 2]


def test_the_fingerprint_is_of_names_and_content_with_training_files_first(tmp_path):
    paths = ["train/10/b.png", "train/10/c/a.png", "train/2/a.png", "test/2/a.png"]
    plant(tmp_path, *paths, "val/2/a.png")
    listed = b"".join(f"/{path}".encode() + hashlib.sha256((tmp_path / path).read_bytes()).digest() for path in paths)
    data = open_data(str(tmp_path))
    assert data.fingerprint() == hashlib.sha256(listed).hexdigest() and data.classes == ["10", "2"]


@pytest.mark.parametrize(
    ("paths", "cause"),
    [("cat/1 cat/2 cat/3", "one class only"), ("train/a/1 train/b/1 test/c/1 test/d/1", "No class is shared")],
)
def test_useless_labels_serve_for_training_but_not_for_accuracy(tmp_path, paths, cause):
    data = opened(tmp_path, paths)
    assert len(data.train.load(16)) > 1
    with pytest.raises(DataError, match=cause):
        data.with_test_split()


def test_test_pictures_in_one_folder_make_no_class(tmp_path, caplog):
    data = opened(tmp_path, "train/a/1 train/b/1 test/images/1")
    assert names(data) == ("a b", "-") and "No class is shared" in data.findings.remarks[0]
    assert len(data.with_test_split().train) == 1 and "A fifth of the training images" in caplog.text


@pytest.mark.parametrize(
    ("link", "target", "cause"),
    [
        ("train/c", "../disk/c", "dangling link"),
        ("test", "disk/test", "dangling link"),
        ("train/a/2.png", "gone.png", "dangling link"),
        ("train/a/self", "self", "dangling link"),
        ("train/a/more", "../b", "from one class into another"),
        ("train/b/more", "../a", "from one class into another"),
        ("train/c", "a", "from one class into another"),
        ("train/a/2.png", "../b/1.png", "from one class into another"),
    ],
)
def test_misleading_links_are_named(tmp_path, link, target, cause):
    plant(tmp_path, "train/a/1.png", "train/b/1.png")
    (tmp_path / link).symlink_to(target)
    with pytest.raises(DataError, match=cause) as refusal:
        open_data(str(tmp_path))
    assert link in str(refusal.value)


def test_harmless_links_are_followed_once(tmp_path):
    plant(tmp_path, "site/a/1.png", "disk/b/1.png")
    links = {"b": "../disk/b", "a/2.png": "1.png", "a/up": "..", "a/here": ".", "README.md": "gone"}
    for link, target in links.items():
        (tmp_path / "site" / link).symlink_to(target)
    os.mkfifo(tmp_path / "site/a/pipe.png")
    assert names(open_data(str(tmp_path / "site"))) == ("a a b", "")


def test_a_folder_1100_deep(tmp_path):
    folders = [tmp_path.joinpath(*"d" * depth) for depth in range(1, 1101)]
    for folder in folders:
        folder.mkdir()
    try:
        plant(folders[-1], "1.png")
        assert len(open_data(str(tmp_path)).train.load(16)) == 1
    finally:  # pytest's own cleaning is recursive.
        (folders[-1] / "1.png").unlink()
        for folder in reversed(folders):
            folder.rmdir()


@pytest.mark.parametrize(
    "table",
    [
        "file,label\nimages/01.png,cat\nimages/02.png,dog\nimages/03.png,cat",
        '\ufeffMy scans;;\r\n;;\r\nAge;Class;"File name"\r\n3,5;cat;01.PNG\r\n4; dog ;02.png\r\n\r\n5;cat;03.png',
        "sep=;\nimage;species\nC:\\scans\\images\\01.png;cat\n./images/02.png;dog\n03;cat\n",
        "1\tcat\n2\tdog\n3\tcat\n",
        ",path,label\n1,03.png,cat\n2,02.png,dog\n3,01.png,cat\n",
        "image,cat,dog\n01,1.0,0.0\n02,0.0,1.0\n03,1.0,0.0\n",
    ],
)
def test_labels_in_a_table(tmp_path, table):
    (tmp_path / "labels.csv").write_bytes(table.encode())
    assert names(opened(tmp_path, "images/01 images/02 images/03")) == ("cat dog cat", "")


@pytest.mark.parametrize(
    ("paths", "tables"),
    [
        ("train/1 train/2 test/1", {"train.csv": "1,a\n2,b", "test.csv": "1,b", "sample_submission.csv": "1,a"}),
        ("train/1 train/2 test/1", {"labels.csv": "train/1.png,a\ntrain/2.png,b\ntest/1.png,b"}),
        ("1 2 3", {"train.csv": "1,a\n2,b", "test.csv": "3,b"}),
        ("1 2 3", {"index.csv": "1,a,train\n2,b,train\n3,b,Test"}),
    ],
)
def test_tables_with_splits(tmp_path, paths, tables):
    for name, rows in tables.items():
        (tmp_path / name).write_text(f"id,label,split\n{rows}")
    assert names(opened(tmp_path, paths)) == ("a b", "b")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (b"file,label\n2.png,a\n2.png,b", "line 3.*an earlier line"),
        (b"file,label\n1.png,a", "line 2: several pictures"),
        (b"file,age,site\n2.png,3,north", "heading `label`"),
        ("file,label\n2.png,é".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_an_ambiguous_table_is_explained(tmp_path, table, cause):
    (tmp_path / "labels.csv").write_bytes(table)
    with pytest.raises(DataError, match=cause):
        opened(tmp_path, "all/1 all/2 all/more/1")


def test_a_table_may_spell_a_class_in_two_ways(tmp_path):
    (tmp_path / "labels.csv").write_text("file,label\n1,cat\n2,Cat\n3,cat\n4,A\n5,a")
    assert names(opened(tmp_path, "1 2 3 4 5")) == ("cat cat cat A a", "")


def test_gaps_in_a_table_are_told_and_its_labels_enter_the_fingerprint(tmp_path, caplog):
    (tmp_path / "labels.csv").write_text("file,label\n1.png,NA\n2.png,None\n9.png,NA")
    data = opened(tmp_path, "1 2 3")
    assert names(data) == ("NA None -", "") and "3.png" in caplog.text and "'9.png' in line 4" in caplog.text
    before = data.fingerprint()
    (tmp_path / "labels.csv").write_text("file,label\n1.png,None\n2.png,NA")
    assert open_data(str(tmp_path)).fingerprint() != before


@pytest.mark.parametrize(
    ("paths", "name", "table", "train"),
    [
        ("a/1 b/2", "labels.csv", "file,label\n1.png,0\n2.png,1", "a b"),
        ("1 2", "sizes.csv", "file,width,height\n1.png,32,32\n2.png,32,32", "- -"),
        ("1 2", "boxes.csv", "file,class\n1.png,cat\n1.png,dog", "- -"),
    ],
)
def test_other_tables_change_nothing(tmp_path, paths, name, table, train):
    before = opened(tmp_path, paths).fingerprint()
    (tmp_path / name).write_text(table)
    data = open_data(str(tmp_path))
    assert names(data) == (train, "") and data.fingerprint() == before


@pytest.mark.parametrize(("x", "y"), [("{}_images", "{}_labels"), ("x_{}", "y_{}")])
def test_an_npz_file_with_several_splits(tmp_path, x, y):
    arrays = {}
    for split, labels in {"train": [0, 1, 1], "val": [0], "test": [1, 0]}.items():
        arrays |= {x.format(split): np.ones((len(labels), 4, 4), "u1"), y.format(split): np.uint8(labels)[:, None]}
    np.savez(tmp_path / "set.npz", **arrays)
    assert names(open_data(str(tmp_path / "set.npz"))) == ("0 1 1", "1 0")


@pytest.mark.parametrize(
    ("y", "train"),
    [
        (np.eye(3)[[2, 0, 1]], "2 0 1"),
        ([[False, True], [False, False], [True, False]], "1 - 0"),
        ([[1, 1], [0, 1], [1, 0]], "- - -"),
        ([b"cat", b"dog", b"cat"], "cat dog cat"),
    ],
)
def test_forms_of_labels_in_an_npz_file(tmp_path, y, train):
    np.savez(tmp_path / "set.npz", x=np.ones((3, 4, 4), "u1"), y=y)
    assert names(open_data(str(tmp_path / "set.npz"))) == (train, "")


def test_folders_past_the_longest_path_are_explained(tmp_path, monkeypatch):
    for name in (tmp_path, *["d" * 200] * 25):
        Path(name).mkdir(exist_ok=True)
        monkeypatch.chdir(name)
    with pytest.raises(DataError, match="nested too deeply"):
        open_data(str(tmp_path))


def table(path, *lines):
    path.write_text("\n".join(lines))


def test_labels_win_over_a_folder_for_each_patient_and_another_table_is_pointed_out(tmp_path, caplog):
    plant(tmp_path, "p1/1.png", "p2/1.png", "p3/1.png")
    table(tmp_path / "metadata.csv", "file,dx", "p1/1.png,y", "p2/1.png,n", "p3/1.png,y")
    assert open_data(str(tmp_path)).classes == ["p1", "p2", "p3"] and "name it labels.csv" in caplog.text
    (tmp_path / "metadata.csv").rename(tmp_path / "labels.csv")
    assert names(open_data(str(tmp_path))) == ("y n y", "")


@pytest.mark.parametrize("header", ["file,patient_name", "file,y"])
def test_a_table_about_something_else_gives_no_classes(tmp_path, header):
    plant(tmp_path, "a.png", "b.png", "c.png", "d.png")
    table(tmp_path / "meta.csv", header, "a.png,Doe", "b.png,Doe", "c.png,Roe", "d.png,Roe")
    assert open_data(str(tmp_path)).classes == []


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["No,id,label", "1,3,a", "2,2,b", "3,1,c"], "c b a"),
        (["file,label", "1.dcm,a", "2.0,b", "3.png,#N/A"], "a b -"),
        (["file,a,b", "1,TRUE,FALSE", "2,FALSE,TRUE", "3,FALSE,FALSE"], "a b -"),
    ],
)
def test_each_row_reaches_its_own_picture(tmp_path, lines, expected):
    plant(tmp_path, "1.png", "2.png", "3.png")
    table(tmp_path / "labels.csv", *lines)
    assert names(open_data(str(tmp_path))) == (expected, "")


def test_a_row_for_a_missing_picture_labels_none_in_another_folder(tmp_path):
    plant(tmp_path, "s1/a.png", "s1/b.png", "s1/c.png", "s2/d.png")
    table(tmp_path / "labels.csv", "file,label", "s1/a.png,x", "s1/b.png,y", "s2/c.png,y", "s2/d.png,x")
    assert names(open_data(str(tmp_path))) == ("x y - x", "")


def test_splits_that_are_named_unalike_are_splits_or_pointed_out(tmp_path, caplog):
    plant(tmp_path / "one", "Training/a/1.png", "Training/b/1.png", "Validation_Set/a/1.png")
    assert names(open_data(str(tmp_path / "one"))) == ("a b", "a")
    plant(tmp_path / "two", "ISIC_Training_Input/1.png", "ISIC_Test_Input/1.png")
    assert open_data(str(tmp_path / "two")).classes and "If they are splits" in caplog.text
