"""Every defense, attack, task and command on a stand-in for a GPU, which refuses what CUDA would."""

import itertools
import json

import pytest
import torch

import fssl as api
from fssl_client.participant import Participant
from fssl_client.settings import ClientSettings
from fssl_common import registry
from fssl_common.data.images import Examples
from fssl_common.models.weights import serialize
from fssl_common.runtime import devices
from fssl_common.settings.plan import DataDeclaration, ModelSettings, Plan, TaskChoice
from fssl_common.tasks import settled, task_of
from fssl_lab.experiment.settings import load_experiment
from fssl_lab.measure import device_check
from fssl_lab.measure.device_check import DeviceCheck
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.round import Upload
from fssl_server.defenses.rules.krum import Krum
from fssl_server.settings import DefenseChoice
from tests.support.experiments import run_toy
from tests.support.parties import fssl, random_images, sets
from tests.support.plugins import named
from tests.support.rounds import BRIEF, CPU, PLAN, SUPERVISED_PLAN, aggregator_of, fresh_network, images, perturbed
from tests.support.second_device import DEVICE, second_device, waits


@pytest.fixture(autouse=True)
def on_the_stand_in():
    with second_device():
        yield


def test_the_stand_in_refuses_mixing():
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2).to(DEVICE) + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator of another device"):
        torch.rand(2, generator=torch.Generator(), device=DEVICE)
    assert (torch.ones(2).to(DEVICE) * torch.tensor(2)).cpu().tolist() == [2, 2]


@pytest.mark.parametrize("name", registry.registered("defense"))
def test_every_defense_gives_the_cpus_result(name):
    plan = SUPERVISED_PLAN if name == "deepsight" else PLAN
    options = (BRIEF | {"fedavg": {"unlearn": True}}).get(name, {})
    defense = make_defense(DefenseChoice(name=name, steering=True, opposition=True, **options))
    base = fresh_network(plan).snapshot()
    uploads = [Upload(f"c{index}", perturbed(base, index, 0.005 * (index + 1))) for index in range(4)]
    here, there = (
        aggregator_of(defense, task_of(plan), images(), device=device, stop_on_defense_error=True).aggregate(
            1, base, uploads
        )
        for device in (CPU, DEVICE)
    )
    assert [verdict.accepted for verdict in there.verdicts] == [verdict.accepted for verdict in here.verdicts]
    torch.testing.assert_close(there.weights, here.weights, atol=1e-3, rtol=1e-2)


ROLES = [
    *({"attack": {"name": name}} for name in registry.registered("attack")),
    *({"task": name} for name in (*registry.registered("task"), named("Momentum"))),
]


@pytest.mark.parametrize("role", ROLES, ids=lambda role: str(next(iter(role.values())))[-20:])
def test_every_attack_and_task_trains(role, tmp_path):
    attack = role.get("attack")
    supervised = role.get("task") == "supervised" or attack == {"name": "dynamic"}
    task = TaskChoice(name="supervised", classes=2) if supervised else TaskChoice(name=role.get("task", "simclr"))
    plan = PLAN.model_copy(update={"task": task, "data": DataDeclaration(name="private")})
    if task.name == "mae":
        plan = plan.model_copy(update={"model": ModelSettings(encoder="timm:test_vit", lora=2)})
    if attack in ({"name": "a3fl"}, {"name": "iba"}):
        attack = attack | {"trigger_steps": 1}
    if attack and "epochs" in registry.load("attack", attack["name"]).model_fields:
        attack = attack | {"epochs": 1}
    malice = {"role": "malicious", "attack": attack} if attack else {}
    participant = Participant(ClientSettings(data=str(random_images(tmp_path / "own.npz")), **malice), plan)
    network = fresh_network(plan)
    participant.enter("run", serialize(network.part(network.snapshot(), "frozen", "local")))
    model = serialize(network.part(network.snapshot(), "shared"))
    assert participant.device == DEVICE and model not in [participant.train(model, number) for number in (1, 2)]
    assert participant._examples.images.device == CPU


def test_the_stand_in_counts_each_wait_for_the_device():
    values = torch.ones(2).to(DEVICE)
    waits.clear()
    assert [float(values.sum()), values.cpu().tolist(), len(values[values > 0])] == [2, [1, 1], 2] and len(waits) == 3


@pytest.mark.parametrize("name", registry.registered("task"))
def test_no_step_of_a_task_waits_for_the_device(name):
    plan = Plan(model={"encoder": "timm:test_vit" if name == "mae" else "small-cnn"}, task=name)
    task = task_of(settled(plan, lambda: ["a", "b"]))
    network, examples = task.make_network(DEVICE), Examples(images(4), torch.arange(4) % 2).to(DEVICE)
    task.begin(network, network.snapshot())

    def waited(steps):
        waits.clear()
        task.train(network, examples, devices.generator(DEVICE, 0), epochs=steps)
        return list(waits)

    waited(1)  # It fills the caches.
    assert waited(2) == waited(1)


def test_the_commands(tmp_path):
    run = tmp_path / "run"
    run_toy(run, device="auto", launcher="auto", rounds=1, record_uploads="true")
    assert not list(run.glob("logs/*")), "on a GPU, the parties share one process"
    assert json.loads((run / "run.json").read_text())["resolved"]["device"] == DEVICE.type
    assert "After 1 of 1" in fssl("score", run) and "client-5" in fssl("inspect", run, "--defense", "flare")
    assert "mlp" in fssl("evaluate", run, "--classifier=knn", "--classifier=mlp", "--epochs=1")
    assert fssl("report", run).strip().endswith("report.html")


@pytest.mark.slow
def test_the_gpu_check_passes_and_can_fail(monkeypatch):
    small = {"data.partition.images": 4, "data.partition.shards": 3, "inspection.images": 8, "model.image_size": 16}
    monkeypatch.setattr(device_check, "DEFAULT_DEFENSE", "fedavg")  # It is only timed, and takes long here.
    printed = fssl("check-gpu", "quick", *sets(small))
    assert "ok      krum" in printed and "training: 3 clients, 4 images" in printed
    kept = itertools.cycle([1, 2])
    monkeypatch.setattr(Krum, "kept", lambda self, uploads, f: next(kept))
    assert "These differ from the CPU's: krum" in fssl("check-gpu", "quick", *sets(small), code=1)


@pytest.mark.slow
def test_the_gpu_check_allows_what_bfloat16_does_to_a_deep_encoder():
    settings = {"model": {"encoder": "resnet50-standard", "image_size": 32}, "precision": "bfloat16"}
    experiment = load_experiment("quick", settings)
    comparison = next(c for c in DeviceCheck(experiment, CPU).comparisons() if "precision" in c.what)
    assert comparison.difference > 0.1 and comparison.passed


def test_the_python_names(tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten()).to(DEVICE)
    base = module.state_dict()
    uploads = {str(step): {name: tensor + step / 100 for name, tensor in base.items()} for step in range(3)}
    result = api.Aggregator(module, images().to(DEVICE), "eminspector").aggregate(base, uploads)
    assert {tensor.device for tensor in result.weights.values()} == {DEVICE}
    tiny = {"model.image_size": 16, "training.epochs": 1}
    with api.Server(
        run_dir=tmp_path,
        listen="127.0.0.1:0",
        defense="fedavg",
        min_clients=1,
        rounds=1,
        monitor_data="digits",
        settings=tiny,
    ) as server:
        assert api.Client(server.address).run().device == CPU and server.wait().rounds[0].accuracy > 0.5
