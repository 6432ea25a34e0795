import numpy as np
import pytest
import torch
from PIL import Image

from fssl_common.data.images import Examples
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError, SettingsError
from fssl_common.models.evaluation import share
from fssl_common.models.files import save_encoder
from fssl_common.runtime import devices
from fssl_common.settings.plan import ModelSettings, Plan, TaskChoice, Training
from fssl_common.tasks import settled, task_of
from fssl_common.tasks.supervised import load_classifier, predictions
from tests.support.rounds import CPU, fresh_network, images


def supervised(classes, **plan):
    return task_of(Plan(task=TaskChoice(name="supervised", classes=classes), **plan))


def folder_of(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(root / path)
    return open_data(str(root))


def test_lenet_learns_the_digits_and_is_saved_with_its_label_layer(tmp_path):
    task = supervised(10, model=ModelSettings(encoder="lenet"), training=Training(learning_rate=0.01))
    train, test = task.adopt(open_data("digits")).for_evaluation(32, None, None)
    network = fresh_network(task.plan)
    task.train(network, train, devices.generator(CPU, 0))
    predicted = task.classifier(network, train, 1)(test.images)
    assert share(predicted == test.labels) > 0.9
    save_encoder(tmp_path / "model", network.snapshot(), task.plan)
    loaded, classes = load_classifier(tmp_path / "model")
    assert classes == tuple("0123456789") and torch.equal(predictions(loaded, test.images), predicted)


def test_initial_weights_give_their_outputs_by_name(tmp_path):
    earlier, later = supervised(["bird", "cat", "dog"]), supervised(["dog", "cow", "bird"], seed=1)
    saved, network = earlier.make_network(CPU), later.make_network(CPU)
    save_encoder(tmp_path / "model", saved.snapshot(), earlier.plan)
    cow = network.head.weight[1].clone()
    later.start_from(network, tmp_path / "model")
    assert torch.equal(network.head.weight, torch.stack([saved.head.weight[2], cow, saved.head.weight[0]]))


def test_a_site_that_lacks_a_class_means_the_same_by_the_others(tmp_path):
    data = folder_of(tmp_path, "dog/a.png", "007/b.png", "loose.png")
    assert supervised(["cat", "dog", "7"]).adopt(data).train.labels.tolist() == [2, 1]
    with pytest.raises(DataError, match=r"the class 'dog', which is not in task\.classes: cat, 7"):
        supervised(["cat", "7"]).adopt(data)


def test_what_the_task_cannot_do_without(tmp_path):
    with pytest.raises(DataError, match="needs labels"):
        supervised(2).adopt(folder_of(tmp_path, "a.png"))
    for classes in ([], ["one"], ["1", "01"]):
        with pytest.raises(SettingsError, match="two or more distinct classes"):
            settled(Plan(task=TaskChoice(name="supervised", classes=classes)), list)
    with pytest.raises(SettingsError, match="no effect on simclr"):
        settled(Plan(task=TaskChoice(classes=3)), list)
    with pytest.raises(SettingsError, match=r"'task\.temperature': it has no effect on supervised"):
        settled(Plan(task=TaskChoice(name="supervised", classes=3, temperature=1)), list)


def test_three_images_in_batches_of_two_leave_batch_norm_no_lone_image():
    task = supervised(2, model=ModelSettings(encoder="resnet18-standard"), training=Training(epochs=1, batch_size=2))
    examples = Examples(images(3), torch.tensor([0, 1, 0]))
    assert task.train(task.make_network(CPU), examples, devices.generator(CPU, 0)).isfinite()


def test_tiny_imagenet_in_its_original_layout(tmp_path, caplog):
    pictures = ["train/n01/images/n01_0.JPEG", "train/n02/images/n02_0.JPEG", "test/images/test_0.JPEG"]
    folder_of(tmp_path, *pictures, "val/images/val_0.JPEG", "val/images/val_1.JPEG")
    (tmp_path / "train/n01/n01_boxes.txt").write_text("n01_0.JPEG\t0\t10\t63\t58\n")
    (tmp_path / "wnids.txt").write_text("n01\nn02\n")
    annotations = tmp_path / "val/val_annotations.txt"
    annotations.write_bytes(b"val_0.JPEG\tn02\t0\t32\t44\t62\r\nval_1.JPEG\tn01\t52\t55\t57\t59\r\n")
    data = open_data(str(tmp_path))
    assert data.classes == ["n01", "n02"] and np.array_equal(data.test.labels, [1, 0]) and not caplog.text
    annotations.write_text("val_0.JPEG\tn02\n")
    with pytest.raises(DataError, match=r"no class for 1 pictures, such as .*val_1"):
        open_data(str(tmp_path))
