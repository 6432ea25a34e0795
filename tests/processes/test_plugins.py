"""Plug-ins from a loose file and from Python, with real servers and clients."""

import json
import logging
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fssl as api
from fssl_client.session import _read_plan
from fssl_common.errors import FsslError
from fssl_common.models.weights import read_weights, serialize, under
from fssl_server.storage.run_folder import RunFolder
from tests.support.parties import free_address, fssl
from tests.support.plugins import named
from tests.support.rounds import same_weights

EXAMPLES = Path(__file__).parents[2] / "examples"


class Scans(torch.utils.data.Dataset):
    classes = ("cat", "dog")

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.full((1, 20, 24), index / 5), index % 2


def test_a_client_with_its_own_dataset_and_training_joins_a_real_server(parties):
    server = parties.server(defense="fedavg", min_clients=1, rounds=2, task="supervised", task__classes='["dog","cat"]')
    seen, handlers = (
        [],
        (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), list(logging.root.handlers)),
    )

    @torch.no_grad()
    def train(network, job):
        seen.append((job.round, job.examples.images[:, 0, 0, 0].tolist(), job.examples.labels.tolist()))
        network.head.bias += 0.25

    finished = api.Client(server.address, data=Scans(), train=train, id="north").run()
    server.ends()
    assert seen == [(number, [0, 51, 102, 153, 204, 255], [1, 0] * 3) for number in (1, 2)]
    torch.testing.assert_close(finished.head.bias, read_weights(server.folder.model(0))["head.bias"] + 0.5)
    assert handlers == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), logging.root.handlers)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [([torch.randn(3, 8, 8)] * 2, "leave out Normalize"), ([torch.rand(5)] * 2, "the shape"), (iter([]), "__len__")],
)
def test_a_dataset_that_cannot_be_used_is_explained(parties, data, complaint):
    with pytest.raises(FsslError, match=complaint):
        api.Client(parties.server().address, data=data).run()


def test_a_task_from_a_file_keeps_its_local_state_across_a_clients_restart(parties, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def federate(run, ends):
        address = free_address()
        for rounds in ends:
            server = parties.server(
                run=run, listen=address, task=named("Momentum"), defense="fedavg", min_clients=1, rounds=rounds
            )
            parties.client(address, "north", "--plugin", named("Momentum"), "--out", tmp_path / f"{run}.out").ends()
            server.ends()
        return server.folder

    restarted = federate("restarted", [1, 3])
    (state,) = tmp_path.glob("runs/clients/north/*/local-3.safetensors")
    assert read_weights(state)["local.steps"] == 3 and not state.stat().st_mode & 0o077
    unbroken = federate("unbroken", [3])
    assert restarted.newest_model.read_bytes() == unbroken.newest_model.read_bytes()
    first, last = read_weights(unbroken.model(0)), read_weights(unbroken.newest_model)
    assert torch.equal(first["head.3.weight"], last["head.3.weight"])
    assert not torch.equal(first["head.3.weight"], read_weights(state)["network.head.3.weight"])


def test_frozen_and_tied_tensors_do_not_travel_and_nobody_changes_them(parties, tmp_path):
    plugin = named("tied_and_partly_frozen")
    server = parties.server(defense="flame", model__encoder=plugin, rounds=1, record_uploads="true")
    (site,) = parties.joined(server, "site")
    clients = [parties.client(server.address, name, "--plugin", plugin, "--out", tmp_path / name) for name in "ab"]
    task, first = site.task(), read_weights(server.folder.model(0))
    shared = safetensors.torch.load(site.download(task))
    assert set(first) - set(shared) == {"encoder.stem.weight", "encoder.stem.bias", "encoder.second.weight"}
    assert "Path" not in task.plan_json and json.loads(task.plan_json)["model"]["encoder"] == "tied_and_partly_frozen"
    site.upload(1, serialize(shared | {"encoder.stem.bias": first["encoder.stem.bias"] + 1}))
    for client in clients:
        client.ends()
    last = read_weights(server.folder.newest_model)
    assert all(torch.equal(first[name], last[name]) for name in ("encoder.stem.weight", "encoder.stem.bias"))
    assert torch.equal(last["encoder.first.weight"], last["encoder.second.weight"])
    assert not torch.equal(last["encoder.first.weight"], first["encoder.first.weight"])
    assert "FILE.py:tied_and_partly_frozen" in fssl("evaluate", tmp_path / "a", "--data", "digits", code=2)
    assert same_weights(api.load_encoder(tmp_path / "a", plugin).encoder.state_dict(), under("encoder.", last))
    assert "site" in fssl("inspect", server.folder.path, "--plugin", plugin)


def test_a_client_without_the_plug_in_is_told_so(parties):
    server = parties.server(task=named("Momentum"))
    assert "--plugin FILE.py:Name" in parties.client(server.address, "north").ends(2)


def test_neither_a_plan_nor_a_model_file_can_make_this_process_run_a_file(tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    for plan in ({"task": {"name": f"{tmp_path}/trap.py:X"}}, {"model": {"encoder": f"{tmp_path}/trap.py:X"}}):
        with pytest.raises(FsslError, match="names and no paths"):
            _read_plan(json.dumps(plan))
        (tmp_path / "model").write_bytes(serialize({}, {"model": {}, "task": {}} | plan))
        with pytest.raises(FsslError, match="names and no paths"):
            api.load_encoder(tmp_path / "model")
    assert not (tmp_path / "sprung").exists()


def test_all_four_kinds_from_files_give_the_same_bits_under_both_launchers(tmp_path, monkeypatch):
    plugins = {
        "defense": f"{EXAMPLES}/mine.py:SteadiestHalf",
        "attack": f"{EXAMPLES}/mine.py:PullTogether",
        "task": named("Momentum"),
        "encoder": named("tied_and_partly_frozen"),
    }
    for launcher in ("inline", "processes"):
        monkeypatch.setenv("FSSL_CACHE", str(tmp_path / f"cache-{launcher}"))
        summary = api.run("quick", tmp_path / launcher, launcher=launcher, settings={"attack.steps": 2}, **plugins)
        assert summary.uploads["malicious"].judged == 2
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
    fssl(
        "compose",
        "quick",
        "--out",
        tmp_path / "bed",
        "--defense",
        plugins["defense"],
        "--set",
        f"task={plugins['task']}",
    )
    assert (
        'name = "/srv/fssl/party/mine.py:SteadiestHalf"' in (tmp_path / "bed/parties/server/settings.toml").read_text()
    )
    assert (tmp_path / "bed/parties/client-1/plugins.py").exists()


SCRIPT = """
import fssl, torch

print("once")

class Mean(fssl.Defense):
    said: str = "nothing"
    def aggregate(self, round):
        return fssl.judge(round, round.shares(torch.ones(len(round))), round.norms, [self.said] * len(round))

class Lazy(fssl.Attack):
    constant = [1]
    def plant(self, network, job):
        self.calls = getattr(self, "calls", 0) + self.constant[0]

class Shrink(fssl.Task):
    def loss(self, network, batch, generator):
        return network(batch.images).square().mean()

encoder = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 5, 4), torch.nn.Flatten())
plugins = dict(attack=Lazy(), task=Shrink(), encoder=encoder)
fssl.run("quick", "run", defense=Mean(said="hello"), launcher="processes", rounds=1, **plugins)
result = fssl.sweep("quick", "grid", {"defense": [Mean(), Mean(said="x")]}, settings={"rounds": 1, **plugins})
print(sorted(result.cells))
"""


@pytest.mark.slow
def test_objects_from_a_script_with_no_main_guard_reach_other_processes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.stdout == "once\n[('Mean',), ('Mean(said=x)',)]\n", done.stderr
    assert {verdict.reason for verdict in RunFolder(tmp_path / "run").records()[0].verdicts} == {"hello"}


@pytest.mark.slow
def test_the_comparison_example_prints_its_table(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLES / "compare.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "defense: SteadiestHalf" in done.stdout and "\nPullTogether " in done.stdout, done.stderr
