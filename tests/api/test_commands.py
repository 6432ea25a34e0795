import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fssl_common import registry
from fssl_server.storage.run_folder import RunFolder
from tests.support.experiments import run_toy
from tests.support.parties import BIN, fssl

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("recorded")
    run_toy(out, record_uploads="true", defense="foolsgold")
    return RunFolder(out)


@pytest.mark.parametrize("package", ["fssl_server", "fssl_client", "fssl"])
def test_help_imports_nothing_heavy(package):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", package, "--help"], capture_output=True, text=True
    )
    assert "Usage:" in result.stdout and not any(name in result.stderr for name in ("torch", "grpc", "pydantic"))


INTERRUPTED_INSIDE_PYTORCH = """
import signal, click, torch
from fssl_common.runtime.commands import Command

class Interrupting:
    def __len__(self): return 1
    def __getitem__(self, index): signal.raise_signal(signal.SIGINT)

click.command(cls=Command)(lambda: torch.asarray(Interrupting()))()
"""


def test_ctrl_c_that_pytorch_turns_into_another_error_is_still_a_clean_stop():
    result = subprocess.run([sys.executable, "-c", INTERRUPTED_INSIDE_PYTORCH], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "Stopped.\n")


def test_list_shows_every_name_and_setting():
    output = fssl("list")
    assert all(
        f"{name}: " in output for kind in ("defense", "attack", "task", "encoder") for name in registry.registered(kind)
    )
    assert "defense.f = none" in output and "paper: " in output
    assert "bounds.max_change = 100" in fssl("list", "settings")


def test_inspect_gives_the_runs_own_verdicts_again(run):
    verdicts = json.loads(fssl("inspect", run.path, "--json"))["verdicts"]
    assert verdicts == [verdict.model_dump() | {"sha256": ""} for verdict in run.records()[1].verdicts]
    assert fssl("inspect", run.path, "--round", 1, "--defense", "krum").count("REJECTED") == 3
    assert "not recorded" in fssl("inspect", run.path, "--round", 9, code=4)


def test_inspect_says_where_there_is_no_evidence(run, tmp_path):
    command = [BIN / "fssl", "inspect", run.path, "--defense", "krum", "--evidence", tmp_path]
    assert "krum gave no pictures" in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_inspect_takes_loose_files_and_refuses_bad_ones(run, tmp_path):
    shutil.copytree(run.recording(1) / "uploads", tmp_path, dirs_exist_ok=True)
    (tmp_path / "junk.safetensors").write_text("junk")
    result = json.loads(
        fssl("inspect", run.model(0), tmp_path, "--inspection-data", "digits", "--set=defense.steps=3", "--json")
    )
    assert len(result["verdicts"]) == 4 and [refusal["client"] for refusal in result["refusals"]] == ["junk"]
    assert "--inspection-data" in fssl("inspect", run.model(0), tmp_path, code=2)


def test_evaluate_trains_downstream_classifiers(run):
    kinds = [part for name in ("knn", "linear", "mlp") for part in ("--classifier", name)]
    scores = json.loads(fssl("evaluate", run.path, *kinds, "--epochs", 30, "--json"))
    assert all(score["accuracy"] > 0.4 and score["asr"] is not None for score in scores.values()), scores
    plain = fssl("evaluate", run.newest_model, "--data", "digits", "--classifier", "knn", "--json")
    assert json.loads(plain)["knn"] == {
        "accuracy": scores["knn"]["accuracy"],
        "asr": None,
        "asr_nontarget": None,
    }
    assert "--data" in fssl("evaluate", run.newest_model, code=2)


def install(source, target):
    command = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", target, source]
    subprocess.run([sys.executable, "-m", "pip", *command], check=True, capture_output=True)
    return os.environ | {"PYTHONPATH": str(target)}


def test_the_example_defense_installs_from_its_own_package(run, tmp_path):
    environment = install(ROOT / "examples/geometric-median", tmp_path)
    command = [
        BIN / "fssl",
        "inspect",
        run.path,
        "--defense",
        "geometric-median",
        "--set",
        "defense.steps=5",
        "--json",
    ]
    verdicts = json.loads(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)["verdicts"]
    assert sum(verdict["weight"] for verdict in verdicts) == pytest.approx(1)


def test_the_wheel_holds_the_package_the_commands_and_the_presets(tmp_path):
    environment = install(ROOT, tmp_path)
    assert {path.name for path in (tmp_path / "bin").iterdir()} == {"fssl", "fssl-client", "fssl-server"}
    script = "import fssl, fssl_lab.experiment.settings as s\n"
    script += "print(fssl.__file__, s.load_experiment('demo').training.epochs)"
    printed = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert printed.stdout == f"{tmp_path}/fssl/__init__.py 4\n"


def test_the_names_in_the_docs_of_0_3_0_are_where_they_were():
    homes = {
        "fssl_server.defenses": "Defense Outcome Round judge",
        "fssl_client.attacks.base": "Attack",
        "fssl_common.models.files": "load_encoder",
        "fssl_common.tasks.supervised": "load_classifier predictions",
        "fssl_common.wire.federation_pb2": "Task Blob",
        "fssl_common.wire.federation_pb2_grpc": "FederationStub",
    }
    assert all(hasattr(importlib.import_module(home), name) for home, names in homes.items() for name in names.split())
