"""Augmentation, the SimCLR loss, the training loop and kNN."""

import math

import pytest
import torch
from torchvision.transforms.v2 import functional as reference

from fssl_common.data.images import Examples
from fssl_common.models.evaluation import knn_votes
from fssl_common.runtime import devices
from fssl_common.settings.plan import Augmentation, Training
from fssl_common.tasks import task_of
from fssl_common.tasks.augment import augment, recolour, reframe
from fssl_common.tasks.batches import batches
from fssl_common.tasks.simclr import contrastive_loss
from tests.support.rounds import CPU, PLAN, fresh_network, images

STILL = {"crop_area": (1, 1), "crop_aspect": 1, "flip": 0, "jitter": 0, "grey": 0}
PIXELS = images(3) / 255


def draws(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None].expand(-1, 3)


def test_each_image_gets_its_own_view():
    views = augment(images(1).expand(32, -1, -1, -1), Augmentation(), devices.generator(CPU, 0))
    assert len(views.flatten(1).unique(dim=0)) == 32 and 0 <= views.min() <= views.max() <= 1
    assert 0 < sum(torch.allclose(view[0], view[1], atol=1e-5) for view in views) < 16


def test_no_augmentation_changes_nothing_and_a_flip_is_a_flip():
    generator = devices.generator(CPU, 0)
    torch.testing.assert_close(augment(images(3), Augmentation(**STILL), generator), PIXELS)
    torch.testing.assert_close(augment(images(3), Augmentation(**STILL | {"flip": 1}), generator), PIXELS.flip(3))


def test_a_crop_is_torchvisions():
    view = reframe(PIXELS, Augmentation(crop_area=(0.25, 0.25)), draws(0, 1, 0.5, 0, 1, 0.5, 0.5, 0.5))
    expected = reference.resized_crop(PIXELS, top=8, left=0, height=8, width=8, size=[16, 16])
    torch.testing.assert_close(view[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1])


def test_colour_changes_are_torchvisions():
    expected = reference.adjust_brightness(PIXELS, 1.4)
    expected = reference.adjust_saturation(reference.adjust_contrast(expected, 0.6), 1.2)
    close = {"atol": 1e-3, "rtol": 0}
    torch.testing.assert_close(recolour(PIXELS, Augmentation(), draws(0, 1, 1, 0, 0.75, 0.5)), expected, **close)
    grey = reference.rgb_to_grayscale(PIXELS, 3)
    torch.testing.assert_close(recolour(PIXELS, Augmentation(), draws(1, 0, 1, 1, 1, 1)), grey, **close)


def test_the_contrastive_loss_by_hand():
    views = torch.tensor([[1.0, 0], [0, 2], [3, 0], [0, 1]])
    assert contrastive_loss(views, 0.5).item() == pytest.approx(-math.log(math.e**2 / (math.e**2 + 2)))


@pytest.mark.parametrize("count", [2, 7, 8, 9])
def test_shards_around_the_batch_size_train_on_every_image(count):
    generator = devices.generator(CPU, 0)
    assert sorted(torch.cat(list(batches(count, 8, 1, generator))).tolist()) == list(range(count))
    plan = PLAN.model_copy(update={"training": Training(epochs=1, batch_size=8)})
    network = fresh_network()
    before = network.snapshot()
    assert task_of(plan).train(network, Examples(images(count), torch.zeros(count)), generator).isfinite()
    assert not torch.equal(network.snapshot()["encoder.0.weight"], before["encoder.0.weight"])


def test_knn_votes_by_hand():
    bank, labels = torch.tensor([[2.0, 0], [0, 1], [-1, 0], [-1, -1]]), torch.tensor([0, 1, 1, 0])
    votes = knn_votes(torch.tensor([[3.0, 4]]), bank, labels, neighbours=2)
    assert votes[0].tolist() == pytest.approx([math.exp(1.2), math.exp(1.6)])
