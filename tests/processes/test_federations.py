"""Real clients against a real server."""

import os
import subprocess

import pytest
import torch

from fssl_client.participant import Participant
from fssl_client.settings import ClientSettings
from fssl_common import registry
from fssl_common.errors import FsslError
from fssl_common.models.files import load_encoder
from fssl_common.settings.plan import DataDeclaration, Plan
from fssl_server.storage.run_folder import RunFolder
from tests.support.parties import BIN, PATIENCE, free_address, random_images, sets
from tests.support.rounds import BRIEF, images


@pytest.mark.slow
def test_the_four_terminal_example_with_the_server_started_last(tmp_path):
    address = free_address()
    commands = [
        ["fssl-client", "--server", address, "--out", "out/encoder.safetensors"],
        ["fssl-client", "--server", address],
        ["fssl-client", "--server", address, "--role", "malicious", "--trigger", "coordinated"],
        ["fssl-server", "--defense", "eminspector", "--listen", address, "--rounds", "1"],
    ]
    environment = os.environ | dict.fromkeys(("http_proxy", "https_proxy"), f"http://{free_address()}")
    environment["no_proxy"] = ""
    options = {"cwd": tmp_path, "env": environment, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([BIN / name, *arguments], **options) for name, *arguments in commands]
    try:
        logs = [process.communicate(timeout=PATIENCE)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * 4, logs
    assert {log.split("from shard ")[1][0] for log in logs[:3]} == {"0", "1", "2"}
    assert "among the most alike" in logs[3] and "Device: " in logs[3]
    folder = RunFolder(tmp_path / "runs/server")
    assert len(folder.records()[0].verdicts) == 3
    saved, final = load_encoder(tmp_path / "out/encoder.safetensors"), load_encoder(folder.newest_model)
    assert torch.equal(saved(images()), final(images()))
    assert not any(b"malicious" in path.read_bytes() for path in folder.path.glob("*.json*"))


@pytest.mark.parametrize("task", [pytest.param("simclr", marks=pytest.mark.slow), "supervised"])
def test_every_defense_and_every_attack_completes_rounds(parties, tmp_path, task):
    """One set of clients lives through a server restart for each defense."""
    attacks, defenses = list(registry.registered("attack")), list(registry.registered("defense"))
    if task == "simclr":
        # Admission refuses zeros, and the rest of the junk together would be a third of the clients.
        attacks = sorted(set(attacks) - {"dynamic", "junk-zeros", "junk-noise", "junk-statistics"})
        # These variants of others would only add processes. Each trains in the tests of the second device.
        attacks = sorted(set(attacks) - {"a3fl", "drupe", "iba", "neurotoxin", "piecemeal", "rehearsed"})
        defenses.remove("deepsight")
    else:
        attacks, defenses = ["dynamic", "badencoder"], ["deepsight", "fltrust", "sentry"]
    address, shared = free_address(), {"task": task, "inspection__data": random_images(tmp_path / "own.npz")}
    quickly = {
        name: sets({"attack.epochs": 1}) * ("epochs" in registry.load("attack", name).model_fields) for name in attacks
    }
    clients = [
        parties.client(address, name, "--attack", name, "--role", "malicious", *quickly[name]) for name in attacks
    ]
    clients.append(parties.client(address, "honest"))
    for defense in defenses:
        settings = shared | {"defense": defense, "min_clients": len(clients), "rounds": 999}
        settings |= {f"defense__{key}": value for key, value in BRIEF.get(defense, {}).items()}
        server = parties.server(listen=address, run=defense, **settings)
        server.says("Round 2 is committed")
        server.kill()
        for record in server.folder.records():
            assert len(record.verdicts) == len(clients) and "fail" not in (record.model_kept or "")
    assert all(client.process.is_alive() for client in clients)


def test_a_resnet18_federation_completes_a_round(parties):
    server = parties.server(model__encoder="resnet18", rounds=1)
    for party in (*[parties.client(server.address, name) for name in "abc"], server):
        party.ends()
    (record,) = server.folder.records()
    assert len(record.verdicts) == 3 and record.model_sha256 != server.folder.read_header()["first_model_sha256"]


def test_a_client_can_give_up(parties):
    assert "nothing listens there" in parties.client(free_address(), "a", "--set", "give_up_after=0.3").ends(5)


@pytest.mark.parametrize(
    ("declared", "count", "complaint"),
    [
        ("digits", 8, "trains on the built-in digits"),
        ("private", None, "Give yours as --data PATH"),
        ("private", 1, "at least 2 images"),
        ("private", 0, "must hold images"),
    ],
)
def test_the_wrong_data_is_explained(tmp_path, declared, count, complaint):
    data = None if count is None else str(random_images(tmp_path / "own.npz", count))
    with pytest.raises(FsslError, match=complaint):
        Participant(ClientSettings(data=data), Plan(data=DataDeclaration(name=declared)))
