import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from fssl_common.errors import SettingsError
from fssl_common.runtime import devices
from fssl_common.settings.layers import nest, read_toml
from fssl_lab.display import Display
from fssl_lab.experiment.inputs import with_values
from fssl_lab.experiment.runner import run_experiment
from fssl_lab.experiment.settings import load_experiment
from fssl_lab.sweeps import local
from fssl_lab.sweeps.grid import SWEEPS, Grid, read_sweep
from fssl_lab.sweeps.results import plan_work
from fssl_server.defenses.rules.sentry.rule import Sentry
from fssl_server.storage.run_folder import RunFolder
from tests.support.experiments import TOY
from tests.support.parties import BIN, fssl, sets, wait_until
from tests.support.rounds import BRIEF

SWEEP = """
preset = "demo"
seeds = [0, 1]
[axes]
defense = ["fedavg", "krum"]
[paper]
krum = [70, 99.5]
"""


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "grid.toml").write_text(SWEEP)
    return lambda out: ["sweep", str(tmp_path / "grid.toml"), "--out", str(tmp_path / out), *sets(TOY)]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Random pictures under the class names that the paper's sweeps aim at."""
    path = tmp_path_factory.mktemp("data") / "images.npz"
    images = np.random.default_rng(0).integers(256, size=(400, 16, 16, 3), dtype=np.uint8)
    np.savez(path, x=images, y=np.resize([*"0123456", "12", "airplane", "bird", "camel", "truck"], 400))
    return dict.fromkeys(("cifar10", "cifar100", "stl10", "gtsrb", "tiny-imagenet"), str(path)) | {"mnist": "digits"}


@pytest.mark.parametrize("name", SWEEPS)
def test_every_shipped_sweep_holds_at_both_scales_and_runs_at_toy_size(name, stand_in, tmp_path, long):
    own = read_sweep(name, {}).preset
    for preset in ("cpu", "paper") if own == "cpu" else (own,):
        sweep = read_sweep(name, {"preset": preset})
        for run in (runs := Grid(sweep, {}).runs()):
            run.experiment.check_parts()
        assert len({run.experiment.model_dump_json() for run in runs}) > 1 or len(runs) == 1
    toy = {
        **{"rounds": 1, "pretraining.rounds": 0, "training.epochs": 1, "workers": 1},
        **{
            "data.partition.shards": 10,
            "data.partition.images": 4,
            "clients_per_round": 10,
            "model.image_size": 16,
        },
        **{"monitor.bank": 40, "monitor.test": 8, "inspection.images": 8, "device": "cpu"},
    }
    runs = Grid(read_sweep(name, {}), {}).runs()
    for number, run in enumerate(runs if long else runs[-1:]):
        fitting = {"model.image_size": 32} if run.experiment.attack.episodes else {}  # Or the texts would not fit.
        fitting |= {"attack.epochs": 1} if "epochs" in run.experiment.attack.own else {}
        fitting |= {f"defense.{key}": value for key, value in BRIEF.get(run.experiment.defense.name, {}).items()}
        fitting |= {"initial_weights": "none"} if run.experiment.initial_weights else {}
        encoder = "timm:test_vit" if run.experiment.model.lora else "small-cnn"
        small = with_values(run.experiment, toy | fitting | {"model.encoder": encoder, "sites": []})
        summary = run_experiment(
            plan_work(small, stand_in, "cpu").runnable, tmp_path / str(number), Display(quiet=True)
        )
        assert summary.rounds == 1 and summary.uploads["honest"].refused == 0


@pytest.mark.slow
def test_a_killed_sweep_ends_with_the_same_table(arguments, tmp_path):
    assert "4 to run" in fssl(*arguments("calm"), "--dry-run") and not (tmp_path / "calm").exists()
    table = fssl(*arguments("calm"))
    assert "±" in table and "(n=2)" in table and "70.0 / 99.5" in table

    def is_halfway():
        runs = (tmp_path / "killed").glob("runs/*")
        busy = [run for run in runs if RunFolder(run).records() and not (run / "summary.json").exists()]
        return busy and list((tmp_path / "killed").glob("results/*.json"))

    with subprocess.Popen([BIN / "fssl", *arguments("killed")], stderr=subprocess.DEVNULL) as sweep:
        try:
            finished = wait_until(is_halfway)
        finally:
            sweep.send_signal(signal.SIGKILL)
    stamps = [path.stat().st_mtime_ns for path in finished]
    assert fssl(*arguments("killed")) == table
    assert stamps == [path.stat().st_mtime_ns for path in finished]
    assert fssl(*arguments("elsewhere"), "--results", tmp_path / "calm/results") == table
    assert not (tmp_path / "elsewhere/runs").exists()
    assert "±" in Path(fssl("report", tmp_path / "calm").strip()).read_text()


def test_a_sweep_goes_on_past_a_failed_run(arguments, tmp_path):
    (tmp_path / "grid.toml").write_text('preset = "demo"\naxes = { "attack.target" = ["cat", "3"] }')
    output = fssl(*arguments("out"), "--jobs", 1, code=1)
    assert "Unknown class of digits 'cat'" in output and "1 runs failed" in output
    assert len(list(tmp_path.glob("out/results/*.json"))) == 1
    (tmp_path / "grid.toml").write_text('axes = { "attack.lamda1" = [1] }')
    assert "Did you mean 'attack.lambda1'" in fssl(*arguments("out"), code=2)


def test_a_result_that_this_release_cannot_read_is_named(arguments, tmp_path):
    result = {"settings": {"telepathy": True}, "files": {}, "summary": {}, "hardware": {}, "curves": {}}
    (tmp_path / "later.json").write_text(json.dumps(result))
    output = fssl(*arguments("out"), "--results", tmp_path, code=4)
    assert "later.json is not a run's result" in output


def test_a_result_counts_only_for_its_own_algorithm_and_device(monkeypatch):
    def key(device="cpu", **settings):
        return plan_work(load_experiment("demo", nest(settings)), {}, device).key

    today = key()
    assert key(**{"defense.limit": 0.4, "launcher": "inline"}) == today
    assert len({today, key(device="cuda"), key(**{"defense.steering": False})}) == 3
    monkeypatch.setattr(Sentry, "revision", 99)
    assert key() != today


def test_local_runs_spread_over_the_gpus(monkeypatch, tmp_path):
    def start(package, arguments, log, plugins):
        placed.append(read_toml(Path(arguments[0]))["device"])
        return mock.Mock(is_alive=lambda: False, exitcode=0)

    placed = []
    monkeypatch.setattr(devices, "usable_devices", lambda name: [torch.device("cuda", index) for index in range(3)])
    monkeypatch.setattr(local, "start_party", start)
    todo = [plan_work(load_experiment("demo", {"seed": seed}), {}, "cuda") for seed in range(3)]
    assert len(list(local.run_locally(todo, tmp_path, None))) == 3 and placed == ["cuda:0", "cuda:1", "cuda:2"]


@pytest.mark.parametrize(("gpus", "device", "calls"), [(0, "cpu", 0), (1, "cuda", 1)])
def test_a_ray_task_uses_a_gpu_only_if_it_asked_for_one(arguments, monkeypatch, gpus, device, calls):
    ray = mock.Mock(nodes=lambda: [{"Alive": True, "Resources": {"CPU": 8, "GPU": 8}}])
    ray.wait.side_effect = KeyboardInterrupt
    monkeypatch.setitem(sys.modules, "ray", ray)
    fssl(*arguments("out"), "--set", "device=auto", "--ray", "auto", "--gpus", gpus, code=130)
    assert ray.remote.call_args.kwargs == {"num_cpus": 1, "num_gpus": gpus, "max_calls": calls}
    assert {call.args[0].device for call in ray.remote()().remote.call_args_list} == {device}


def test_a_table_can_be_run_in_pieces_but_not_mislabelled(arguments, tmp_path):
    fssl(*arguments("out"), "--only", "krum", "--seed", 0)
    (tmp_path / "grid.toml").write_text('title = "Edited"' + SWEEP.replace('"krum"]', '"median", "krum"]'))
    fssl(*arguments("out"), "--only", "fedavg", "--seed", 0)
    table = Path(fssl("report", tmp_path / "out").strip()).with_name("grid.csv").read_text()
    assert table.index("fedavg") < table.index("krum") and "no result" not in table
    assert "varies defense" in fssl(*arguments("out"), "--set", "defense.name=median", code=2)
    assert "not be krum" in fssl(*arguments("out"), "--only", "krum", "--set", "defense=median", code=2)
    assert "--seed" in fssl(*arguments("out"), "--set", "seed=3", code=2)
    assert "Did you mean 'cifar10'" in fssl(*arguments("out"), "--data", "cifar-10=.", code=2)
    assert "NAME=PATH" in fssl(*arguments("out"), "--data", "cifar10=", code=2)


def test_pieces_of_other_data_or_settings_are_not_averaged(arguments, tmp_path):
    def seeds_after(*flags):
        fssl(*arguments("out"), "--only", "fedavg", *flags)
        return [entry["seed"] for entry in json.loads((tmp_path / "out/grid.sweep.json").read_text())["entries"]]

    images = np.random.default_rng(0).integers(256, size=(400, 16, 16, 3), dtype=np.uint8)
    np.savez(tmp_path / "other.npz", x=images, y=np.resize(range(10), 400))
    copy = ("--data", f"digits={tmp_path / 'other.npz'}")
    assert seeds_after("--seed", 0) == [0]
    assert seeds_after("--seed", 1, *copy) == [1]
    assert seeds_after("--seed", 0) == [0]
    assert seeds_after("--seed", 1, "--set", "attack.lambda1=2") == [1]


def grid_of(tmp_path, text):
    (tmp_path / "grid.toml").write_text(text)
    return Grid(read_sweep(str(tmp_path / "grid.toml"), {}), {}).runs()


def test_includes_nest_and_an_axis_needs_no_quotes(tmp_path):
    (tmp_path / "first.toml").write_text("settings.rounds = 7\naxes.attack.scale = [1, 2]")
    (tmp_path / "second.toml").write_text('include = "first.toml"')
    experiments = [run.experiment for run in grid_of(tmp_path, 'include = "second.toml"')]
    assert [(e.rounds, e.attack.scale) for e in experiments] == [(7, 1), (7, 2)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("settings.seed = 7", "--seed"),
        ('include = "grid.toml"', "includes itself"),
        ('axes = { "attack.scale" = [1], who = ["big"] }\nvariants.big.attack.scale = 5', "scale would not be 1"),
    ],
)
def test_a_file_that_would_not_run_what_it_says_is_refused(tmp_path, text, cause):
    with pytest.raises(SettingsError, match=cause):
        grid_of(tmp_path, text)


CLUSTER = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for node in ("head", "worker"):
    cache = {"FSSL_CACHE": f"{sys.argv[1]}/{node}"}
    cluster.add_node(num_cpus=1, object_store_memory=10**8, include_dashboard=False, env_vars=cache)
cluster.wait_for_nodes()
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.mark.cluster
def test_a_ray_cluster_of_two_nodes_gives_the_same_table(arguments, tmp_path):
    """Each node has a cache of its own, and works only there."""
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    options = {"env": environment, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER, tmp_path], **options) as cluster:
        address = cluster.stdout.readline().strip()
        command = [BIN / "fssl", *arguments("ray"), "--seed", "0", "--ray", address]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout == fssl(*arguments("local"), "--seed", 0)
    assert all((tmp_path / node / "cluster-runs").exists() for node in ("head", "worker"))
    assert all(json.loads(path.read_text())["rounds"] == 2 for path in tmp_path.glob("ray/runs/*/summary.json"))
