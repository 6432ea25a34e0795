"""Each method's loss against a slow second implementation, and what it keeps at the client."""

import itertools
import math
import statistics

import pytest
import torch
from torch.nn import functional

from fssl_common.data.images import Examples
from fssl_common.errors import SettingsError
from fssl_common.runtime import devices
from fssl_common.settings.plan import Plan
from fssl_common.tasks import mae, task_of
from fssl_common.tasks.base import rate_factor
from tests.support.rounds import CPU, images, perturbed

BATCH = Examples(images(6), torch.zeros(6))


def ready(name, model=None, training=None, **settings):
    training = {"epochs": 1, "batch_size": 6} | (training or {})
    task = task_of(Plan(task={"name": name, **settings}, model={"image_size": 16} | (model or {}), training=training))
    network = task.make_network(CPU)
    task.begin(network, network.snapshot())
    return task, network


def cosine(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


@pytest.mark.parametrize("name", ["simsiam", "byol"])
def test_each_view_predicts_the_others_target(name):
    task, network = ready(name)
    teacher = network.local.target if name == "byol" else network
    teacher.load_state_dict(perturbed(network.snapshot(), 1))
    views = task.views(BATCH, devices.generator(CPU, 0))
    predictions, targets = network.eval().head(network(views)), teacher.eval().head.projector(teacher(views))
    rows = [(predictions[row].tolist(), targets[(row + 6) % 12].tolist()) for row in range(12)]
    loss = task.loss(network, BATCH, devices.generator(CPU, 0))
    assert loss.item() == pytest.approx(sum(2 - 2 * cosine(*pair) for pair in rows) / 12, rel=1e-5)
    fixed = 2 - 2 * functional.cosine_similarity(predictions, torch.tensor([target for _, target in rows])).mean()
    slopes = (torch.autograd.grad(value, network.encoder[0].weight)[0] for value in (loss, fixed))
    torch.testing.assert_close(*slopes, rtol=1e-3, atol=1e-6)


def test_moco_picks_each_key_from_the_queue_and_then_adds_it():
    task, network = ready("moco", queue_length=10)
    keyed, queue = network.local.target, network.local.queue.tolist()
    keyed.load_state_dict(perturbed(network.snapshot(), 1))
    first, second = task.views(BATCH, devices.generator(CPU, 0)).chunk(2)
    queries, keys = network.eval().head(network(first)).tolist(), keyed.eval().head(keyed(second))
    total = 0
    for query, key in zip(queries, keys.tolist(), strict=True):
        scores = [math.exp(cosine(query, other) / 0.2) for other in (key, *queue)]
        total -= math.log(scores[0] / sum(scores))
    assert task.loss(network, BATCH, devices.generator(CPU, 0)).item() == pytest.approx(total / 6, rel=1e-5)
    with torch.no_grad():
        task.after_step(network)
    torch.testing.assert_close(network.local.queue, torch.cat([functional.normalize(keys), torch.tensor(queue[:4])]))


@pytest.mark.parametrize("name", ["byol", "moco"])
def test_the_copy_follows_by_its_momentum(name):
    task, network = ready(name, momentum=0.75)
    before = network.encoder[0].weight.detach().clone()
    task.train(network, BATCH, devices.generator(CPU, 0))
    expected = 0.75 * before + 0.25 * network.encoder[0].weight
    torch.testing.assert_close(network.local.target.encoder[0].weight, expected)
    assert not torch.equal(before, expected) and not any("local" in name for name in network.state_dict())


@pytest.mark.parametrize("name", ["byol", "moco"])
def test_the_copy_starts_anew_only_after_a_missed_round(name):
    task, network = ready(name)

    def starts_anew(number):
        network.load_state_dict(perturbed(network.snapshot(), number))
        task.train(network, BATCH, devices.generator(CPU, 0), epochs=0, round_number=number)
        return torch.equal(network.local.target.encoder[0].weight, network.encoder[0].weight)

    assert [starts_anew(number) for number in (1, 2, 4, 5)] == [True, False, True, False]


def test_moco_fills_its_queue_before_its_first_step():
    task, network = ready("moco", queue_length=4)
    random_keys = network.local.queue
    task.train(network, BATCH, devices.generator(CPU, 0), epochs=0, round_number=1)
    assert network.local.queue.shape == (4, 64) and not torch.isin(network.local.queue, random_keys).any()


def test_the_projector_learns_slowly_and_the_predictor_quickly():
    task, network = ready("simsiam")
    first = network.snapshot()
    task.train(network, BATCH, devices.generator(CPU, 0))
    names = ("encoder.0.weight", "head.projector.0.weight", "head.predictor.0.weight")
    steps = [float((network.snapshot()[name] - first[name]).abs().max()) for name in names]
    assert steps == pytest.approx([0.002, 0.0001, 0.02], rel=0.01)


def test_fedema_keeps_more_of_its_own_model_the_further_the_global_one_has_diverged():
    task, network = ready("byol", fedema=0.5)

    def kept_share(number, divergence):
        own = network.snapshot()
        network.load_state_dict(own | {"encoder.0.weight": own["encoder.0.weight"] + divergence})
        task.train(network, BATCH, devices.generator(CPU, 0), epochs=0, round_number=number)
        return 1 - float((network.snapshot()["encoder.0.weight"] - own["encoder.0.weight"]).mean()) / divergence

    shares = [kept_share(*each) for each in ((1, 0.1), (2, 0.1), (3, 0.05), (4, 0.4), (6, 0.1))]
    assert shares == pytest.approx([0, 0.5, 0.25, 1, 0], abs=1e-4)


def test_the_head_learns_first_and_frozen_layers_never():
    task, network = ready("simclr", {"frozen": ["0.*"], "frozen_statistics": True}, {"head_rounds": 1})
    first = network.snapshot()

    def changed_in(number):
        task.train(network, BATCH, devices.generator(CPU, 0), round_number=number)
        return {name for name, tensor in network.snapshot().items() if not torch.equal(tensor, first[name])}

    assert {name.split(".")[0] for name in changed_in(1)} == {"head"}
    assert changed_in(2) == set(network.part(first, "shared")) >= {"encoder.1.weight", "head.1.running_mean"}
    assert {"encoder.0.weight", "encoder.1.running_mean"} <= set(network.part(first, "frozen"))
    with pytest.raises(SettingsError, match=r"Unknown tensor in model\.frozen"):
        ready("simclr", {"frozen": ["conv1.*"]})


def test_the_rates():
    training = Plan(training={"warmup_steps": 4, "decay_rounds": 10}).training
    factors = [rate_factor(training, *when) for when in ((1, 1), (1, 9), (6, 4), (11, 4), (99, 2))]
    assert factors == pytest.approx([0.25, 1, 0.55, 0.1, 0.05])
    task, network = ready("simclr", training={"learning_rate": 1e-4, "head_learning_rate": 1e-2, "warmup_steps": 2})
    first = network.snapshot()
    task.train(network, BATCH, devices.generator(CPU, 0))
    steps = [
        float((network.snapshot()[name] - first[name]).abs().max()) for name in ("encoder.0.weight", "head.0.weight")
    ]
    assert steps == pytest.approx([5e-5, 5e-3], rel=0.01)  # Adam's first step is as long as its rate.


def test_mae_paints_back_the_patches_that_the_encoder_never_saw(monkeypatch):
    task, network = ready("mae", {"encoder": "timm:test_vit", "image_size": 32}, hidden_share=0.5)
    views, calls = torch.rand(2, 3, 32, 32, generator=devices.generator(CPU, 0)), []
    monkeypatch.setattr(mae, "augment", lambda *_: views)
    network.head.register_forward_hook(lambda _, inputs, output: calls.append((inputs[2], output)))
    loss = task.loss(network.eval(), BATCH[:2], devices.generator(CPU, 0))
    (hidden, predicted), errors = calls[0], []
    for row, column in itertools.product(range(2), repeat=2):
        top, left = (16 * place for place in divmod(int(hidden[row, column]), 2))
        patch = network.normalized(views)[row, :, top : top + 16, left : left + 16].flatten().tolist()
        mean, deviation = statistics.fmean(patch), math.sqrt(statistics.variance(patch) + 1e-6)
        pairs = zip(predicted[row, column].tolist(), patch, strict=True)
        errors += [(guess - (value - mean) / deviation) ** 2 for guess, value in pairs]
        views[row, :, top : top + 16, left : left + 16] = 0
    assert loss.item() == pytest.approx(statistics.fmean(errors), rel=1e-4)
    task.loss(network, BATCH[:2], devices.generator(CPU, 0))
    assert torch.equal(calls[1][1], predicted)
    with pytest.raises(SettingsError, match="needs a plain ViT"):
        ready("mae")


@pytest.mark.parametrize(
    ("precision", "encoder", "has_it", "expected"),
    [
        ("auto", "resnet18", True, torch.bfloat16),
        ("auto", "resnet18", False, torch.float32),
        ("auto", "small-cnn", True, torch.float32),
        ("float32", "resnet18", True, torch.float32),
        ("bfloat16", "small-cnn", False, torch.bfloat16),
    ],
)
def test_precision_applies_to_training_alone(monkeypatch, precision, encoder, has_it, expected):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: has_it)
    task, seen = task_of(Plan(model={"encoder": encoder, "image_size": 16}, precision=precision)), []
    network = task.make_network(CPU)
    network.encoder.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    assert task.loss(network, BATCH[:2], devices.generator(CPU, 0)).dtype == torch.float32
    network.embed(BATCH.images)
    assert seen == [expected, torch.float32]
