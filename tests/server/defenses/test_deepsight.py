import pytest
import torch

from fssl_common.data.sources import open_data
from fssl_common.errors import SettingsError
from fssl_common.runtime import devices
from fssl_common.settings.plan import ModelSettings, Plan, TaskChoice, Training
from fssl_common.tasks import task_of
from fssl_server.defenses.round import Upload
from fssl_server.defenses.rules.deepsight import DeepSight, in_other_clusters, normalized_energies, threshold_exceedings
from fssl_server.rounds.federation import open_federation
from fssl_server.settings import ServerSettings
from tests.support.rounds import CPU, aggregator_of, fresh_network


def test_energies_and_exceedings_by_hand():
    weights = torch.tensor([[[1.0, -1], [0, 1], [0, 0]], [[1, 0], [1, 0], [0, -1]], [[0, 0]] * 3])
    energies = normalized_energies(weights, torch.tensor([[-1.0, 0, 0], [0, 0, 0], [0, 0, 0]]))
    torch.testing.assert_close(energies, torch.tensor([[0.9, 0.1, 0], [1 / 3] * 3, [0] * 3]))
    assert threshold_exceedings(energies).tolist() == [1, 3, 0]


def test_clusters_become_distances():
    points = torch.tensor([[0.0], [0.1], [0.2], [9], [9.1], [9.2]]).double()
    expected = 1 - torch.block_diag(torch.ones(3, 3), torch.ones(3, 3)).double()
    assert torch.equal(in_other_clusters(torch.cdist(points, points)), expected)


def test_it_rejects_clients_that_train_for_one_label():
    task = TaskChoice(name="supervised", classes=10)
    plan = Plan(model=ModelSettings(image_size=16), task=task, training=Training(epochs=2))
    task, examples = task_of(plan), open_data("digits").train.load(16)

    def upload(number):
        network, own = fresh_network(plan), examples[number::14]
        if number >= 6:
            own = own[own.labels == 9]
        task.train(network, own, devices.generator(CPU, number))
        return Upload(str(number), network.snapshot())

    aggregator = aggregator_of(DeepSight(probes=16), task, examples.images[:2])
    outcome = aggregator.aggregate(1, fresh_network(plan).snapshot(), list(map(upload, range(8))))
    assert [verdict.accepted for verdict in outcome.verdicts] == [True] * 6 + [False] * 2


def test_under_simclr_it_says_so_before_a_run_folder_is_made(tmp_path):
    settings = ServerSettings(defense="deepsight", run_dir=tmp_path / "run")
    with pytest.raises(SettingsError, match="deepsight needs a label layer"), open_federation(settings):
        pass
    assert not settings.run_dir.exists()
