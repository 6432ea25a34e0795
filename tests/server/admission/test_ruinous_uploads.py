"""Finite but enormous tensors, from far past admission's bound to just inside it."""

import pytest
import torch

from fssl_common.data.sources import open_data
from fssl_common.models.evaluation import share
from fssl_common.models.weights import serialize
from fssl_common.runtime import devices
from fssl_common.settings.plan import ModelSettings, Plan, Training
from fssl_common.tasks import task_of
from fssl_server.admission.bounds import rein_in
from fssl_server.admission.checks import Admission
from fssl_server.admission.refusals import Refusal
from fssl_server.defenses.aggregator import Aggregator
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.round import Upload
from fssl_server.settings import Aggregation, Bounds
from tests.support.rounds import CPU, DIGIT_TASK, fresh_network, inspector_of, perturbed, same_weights

PLAN = Plan(
    model=ModelSettings(image_size=16),
    task=DIGIT_TASK,
    training=Training(epochs=1),
)
TASK = task_of(PLAN)
VICTIMS = [
    "encoder.0.weight",
    "encoder.9.weight",
    "encoder.4.running_mean",
    "encoder.4.running_var",
    "head.0.weight",
]


@pytest.fixture(scope="module")
def trained():
    bank, test = open_data("digits").for_evaluation(16, 600, None)
    network = fresh_network(PLAN)
    TASK.train(network, bank, devices.generator(CPU, 0), epochs=4)
    base, honest = network.snapshot(), []
    for client in range(4):
        network.load_state_dict(base)
        TASK.train(network, bank[client::4], devices.generator(CPU, client))
        honest.append(Upload(f"honest-{client}", network.snapshot()))

    def accuracy(weights):
        network.load_state_dict(weights)
        return share(TASK.classifier(network, bank, 10)(test.images) == test.labels)

    return base, honest, bank.images[:20], accuracy


def accuracy_with(trained, path, victim, amount, aggregation):
    base, honest, images, accuracy = trained
    inspector = inspector_of(TASK, images)
    aggregator = Aggregator(aggregation, make_defense(aggregation.defense), inspector)
    noise = torch.rand(base[victim].shape, generator=torch.Generator().manual_seed(0))
    path.write_bytes(serialize(honest[0].weights | {victim: base[victim] + amount * noise}))
    admission = Admission(inspector, aggregation.bounds, serialize(base))
    try:
        uploads = [*honest, admission.read("vandal", 1, path, base)]
    except Refusal:
        uploads = honest
    return accuracy(aggregator.aggregate(1, base, uploads).weights)


@pytest.mark.parametrize("defense", ["fedavg", "eminspector"])
@pytest.mark.parametrize("victim", VICTIMS)
def test_accuracy_stays_intact(trained, tmp_path, defense, victim):
    base, _, _, accuracy = trained
    for amount in (1e30, 1e4, 150, 15):
        after = accuracy_with(trained, tmp_path / str(amount), victim, amount, Aggregation(defense=defense))
        assert after > accuracy(base) - 0.02, amount


def test_without_the_bounds_the_same_upload_costs_accuracy(trained, tmp_path):
    lifted = Aggregation(defense="fedavg", bounds=Bounds(max_change=None, max_lead=None))
    base, _, _, accuracy = trained
    assert accuracy_with(trained, tmp_path / "upload", "encoder.0.weight", 15, lifted) < accuracy(base) - 0.05


def test_ordinary_uploads_are_left_alone_and_the_lead_is_capped(trained):
    base, honest, _, _ = trained
    big = Upload("big", perturbed(base, 0, amount=5))
    uploads = rein_in([*honest, big], base, 5)
    assert uploads[4].unshrunk and same_weights(uploads[4].weights | uploads[4].unshrunk, big.weights)
    assert not any(upload.unshrunk for upload in uploads[:4]) and same_weights(uploads[0].weights, honest[0].weights)
    moves = [float((upload.weights["encoder.3.weight"] - base["encoder.3.weight"]).norm()) for upload in uploads]
    assert moves[4] == pytest.approx(sorted(moves[:4])[2], rel=1e-3)
