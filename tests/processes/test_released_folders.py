"""What 0.3.0 wrote still opens. That release is taken from the git history, and really writes the folders."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fssl_common.models.files import load_encoder
from fssl_common.tasks.supervised import load_classifier
from fssl_server.storage.run_folder import RunFolder
from tests.support.experiments import toy_arguments
from tests.support.parties import TINY, fssl, sets

RELEASE = "952e837"
ROOT = Path(__file__).parents[2]
SCAN = {"defense": "triggerscan", "defense__steps": 3}
EXPERIMENTS = {
    "finished": SCAN | {"record_uploads": "true"},
    "interrupted": {
        "defense": "foolsgold",
        "task": "supervised",
        "attack__name": "dynamic",
        "attack__trigger": "patch",
    },
    "junk": {"defense": "krum", "attack__name": "junk-noise"},
}
SERVER = {"defense": "triggerscan", "defense.steps": 3, "data.name": "digits", "data.partition.images": 8, "rounds": 4}

OLD_PROGRAM = """
import json, pathlib, sys, time
from fssl_lab import monitor
from fssl_lab.cli import main
from fssl_lab.launchers.processes import start_party

if __name__ == "__main__":
    experiments, server = json.loads(sys.argv[1])
    main(["certs", "init", "--client", "north"], standalone_mode=False)
    parties = [start_party("fssl_server", [*server, "--listen=127.0.0.1:0"], pathlib.Path("server.log"))]
    catch_up = monitor.Monitor.catch_up
    for name, arguments in experiments.items():
        def interrupt(self):
            raise KeyboardInterrupt
        monitor.Monitor.catch_up = interrupt if name == "interrupted" else catch_up
        main(["run", *arguments], standalone_mode=False)
    while not pathlib.Path("server/address").exists():
        time.sleep(0.01)
    for name in "abc":
        flags = ["--id", name, "--server", pathlib.Path("server/address").read_text()]
        parties.append(start_party("fssl_client", flags, pathlib.Path("client.log")))
    while pathlib.Path("server/rounds.jsonl").read_text().count("\\n") < 2:
        time.sleep(0.001)
    for party in parties:
        party.kill()
"""


def arguments(home, name):
    return toy_arguments(home / name, launcher="inline", **EXPERIMENTS[name])


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    home = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", "-o", home / "old.tar", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    shutil.unpack_archive(home / "old.tar", home / "source")
    pip = ["pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", home / "site"]
    subprocess.run([sys.executable, "-m", *pip, home / "source"], check=True, capture_output=True)
    (home / "old.py").write_text(OLD_PROGRAM)
    plan = [{name: arguments(home, name) for name in EXPERIMENTS}, ["--run-dir=server", *sets(TINY | SERVER)]]
    environment = os.environ | {"PYTHONPATH": str(home / "site"), "FSSL_CACHE": str(home / "cache")}
    subprocess.run([sys.executable, "old.py", json.dumps(plan)], cwd=home, env=environment, check=True, timeout=300)
    assert all(json.loads((home / name / "run.json").read_text())["format"] == 1 for name in (*EXPERIMENTS, "server"))
    return home


def test_they_are_reported_on_and_resume_with_the_same_command(old, parties):
    for name in (*EXPERIMENTS, "server"):
        assert "rounds are committed" in Path(fssl("report", old / name).strip()).read_text()

    assert not (old / "interrupted/summary.json").exists() and len(RunFolder(old / "interrupted").records()) == 1
    for name in EXPERIMENTS:
        before = RunFolder(old / name).records()
        fssl("run", *arguments(old, name))
        assert RunFolder(old / name).records()[: len(before)] == before
        assert json.loads((old / name / "summary.json").read_text())["rounds"] == 2
    assert len(load_classifier(old / "interrupted/models/round-000001.safetensors")[1]) == 10
    assert load_encoder(old / "finished/model.safetensors")(torch.rand(2, 3, 16, 16)).shape == (2, 128)
    assert "knn" in fssl("evaluate", old / "junk", "--classifier", "knn")
    assert len(json.loads(fssl("inspect", old / "finished", "--json"))["verdicts"]) == 4
    fssl("run", *arguments(old, "finished"), "--set", "rounds=3")
    assert "revision.defense was 1 and is now 2" in RunFolder(old / "finished").read_header()["changes"][0]["changed"]

    folder = RunFolder(old / "server")
    before = folder.records()
    assert {key.split("/")[0] for key in folder.read_state(before[-1])} == {"rule", "opposition"}
    settings = {key.replace(".", "__"): value for key, value in SERVER.items()}
    server = parties.server("--tls", old / "certs/server", run=folder.path, absent_after=1, **settings)
    fssl("certs", "add", "a", "b", "--dir", old / "certs")
    flags = ("--server", server.address, "--tls")
    for client in [parties.start("fssl_client", *flags, old / "certs/clients" / name) for name in ("north", "a", "b")]:
        client.ends()
    assert "revision.defense was 1 and is now 2" in server.log
    assert folder.records()[: len(before)] == before and len(folder.records()) == 4
    assert folder.read_header()["format"] == 2
