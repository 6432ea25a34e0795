"""Every download is a stand-in that writes a few small files."""

import ast
import pickle
import struct
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

from fssl_common.data import named
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError

RED = (200, 30, 30)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FSSL_CACHE", str(tmp_path))
    return tmp_path / "data"


@pytest.fixture(autouse=True)
def served(root, monkeypatch):
    """From an archive's name to its files. Each fetch is noted under `fetched`."""
    archives = {"fetched": []}

    def fetch(url, *_, **__):
        archives["fetched"].append(name := url.rsplit("/", 1)[1])
        if name not in archives:
            raise URLError("no route")
        for path, content in archives[name].items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, BaseException):
                (root / path).write_bytes(b"P6")
                raise content
            (root / path).write_bytes(content) if content else Image.new("RGB", (9, 7), RED).save(root / path)

    for module in (datasets.utils, datasets.cifar, datasets.mnist, datasets.stl10, datasets.gtsrb):
        monkeypatch.setattr(module, "download_and_extract_archive", fetch)
    return archives


@pytest.fixture
def gtsrb(served, monkeypatch):
    monkeypatch.setitem(named.PUBLISHED_COUNTS, "gtsrb", (2, 1))
    training = [f"gtsrb/GTSRB/Final_Training/Images/{name}/1.ppm" for name in ("00000", "00042")]
    served["GTSRB_Final_Training_Images.zip"] = dict.fromkeys(training)
    served["GTSRB_Final_Test_Images.zip"] = {"gtsrb/GTSRB/Final_Test/Images/2.ppm": None}
    served["GTSRB_Final_Test_GT.zip"] = {"gtsrb/GT-final_test.csv": b"Filename;ClassId\n2.ppm;12\n"}
    return training


def pixels(name):
    return open_data(name).train.load(16, np.array([0])).images[0].permute(1, 2, 0).numpy()


def test_a_failed_download_points_to_the_data_flag():
    with pytest.raises(DataError, match=r"(?s)no route.*--data PATH"):
        open_data("cifar10")


def test_the_lock_needs_no_module_that_windows_lacks():
    imports = [node for node in ast.walk(ast.parse(Path(named.__file__).read_text())) if isinstance(node, ast.Import)]
    assert "fcntl" not in {alias.name for node in imports for alias in node.names}


def test_gtsrb_has_the_final_training_set_and_is_fetched_once(served, gtsrb):
    data = open_data("gtsrb")
    assert data.train.labels.tolist() == [0, 42] and data.test.labels.tolist() == [12]
    assert (pixels("gtsrb") == RED).all() and len(served["fetched"]) == 3
    assert data.fingerprint() != "gtsrb"  # That stood for the 26,640 images.


def test_an_interrupted_unpacking_is_repeated_though_no_file_is_missing(served, gtsrb):
    archive = served["GTSRB_Final_Training_Images.zip"]
    open_data("gtsrb")
    (named.cache_folder() / "data" / gtsrb[0]).unlink()
    archive[gtsrb[1]] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        open_data("gtsrb")
    archive[gtsrb[1]] = None
    assert len(open_data("gtsrb").train.load(16, np.array([1]))) == 1


def test_an_archive_that_lacks_pictures_is_refused(served, gtsrb):
    del served["GTSRB_Final_Training_Images.zip"][gtsrb[0]]
    with pytest.raises(DataError, match="1 and 1 images, not 2 and 1"):
        open_data("gtsrb")


def test_half_of_tiny_imagenet_is_completed(root, served, monkeypatch):
    monkeypatch.setitem(named.PUBLISHED_COUNTS, "tiny-imagenet", (2, 1))
    pictures = [f"tiny-imagenet-200/{place}/images/0.JPEG" for place in ("train/n01", "train/n02", "val")]
    labels = {"tiny-imagenet-200/val/val_annotations.txt": b"0.JPEG\tn02\n"}
    served["tiny-imagenet-200.zip"] = dict.fromkeys(pictures) | labels
    open_data("tiny-imagenet")
    (root / pictures[0]).unlink()
    data = open_data("tiny-imagenet")
    assert data.classes == ["n01", "n02"] and data.test.labels.tolist() == [1]


def test_mnist_cut_short_is_unpacked_again(root, served):
    for split in ("train", "t10k"):
        files = {
            f"{split}-images-idx3-ubyte": struct.pack(">4I", 2051, 1, 28, 28) + b"Z" * 784,
            f"{split}-labels-idx1-ubyte": struct.pack(">2IB", 2049, 1, 7),
        }
        served |= {f"{name}.gz": {f"MNIST/raw/{name}": content} for name, content in files.items()}
    assert open_data("mnist").test.labels.tolist() == [7]
    images = root / "MNIST/raw/train-images-idx3-ubyte"
    images.write_bytes(images.read_bytes()[:400])
    assert (pixels("mnist") == 90).all()


def test_cifar_without_its_class_names_is_unpacked_again(root, served, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda path, _: Path(path).exists())
    batch = {"data": np.repeat(np.uint8([RED]), 1024, axis=1), "fine_labels": [1]}
    files = {"train": batch, "test": batch, "meta": {"fine_label_names": ["apple", "camel"]}}
    served["cifar-100-python.tar.gz"] = {f"cifar-100-python/{name}": pickle.dumps(part) for name, part in files.items()}
    assert (pixels("cifar100") == RED).all()
    (root / "cifar-100-python/meta").unlink()
    assert open_data("cifar100").label_of("camel") == 1


def test_stl10_includes_its_unlabelled_split(served, monkeypatch):
    monkeypatch.setattr(datasets.STL10, "_check_integrity", lambda self: True)
    image = np.zeros((3, 96, 96), np.uint8)
    image[0, :48] = 255  # The format is column by column, so this is the left half.
    files = served["stl10_binary.tar.gz"] = {"stl10_binary/class_names.txt": b"airplane\nbird\n"}
    for split, count in {"train": 2, "unlabeled": 3, "test": 1}.items():
        files[f"stl10_binary/{split}_X.bin"] = image.tobytes() * count
        files[f"stl10_binary/{split}_y.bin"] = bytes([2] * count)
    data = open_data("stl10")
    assert data.classes == ["airplane", "bird"] and data.train.labels.tolist() == [1, 1, -1, -1, -1]
    assert pixels("stl10")[12, 2].tolist() == [255, 0, 0] and pixels("stl10")[2, 12].tolist() == [0, 0, 0]
