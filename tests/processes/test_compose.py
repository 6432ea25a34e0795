import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fssl_server.storage.run_folder import RunFolder
from tests.support.experiments import run_toy, toy_arguments
from tests.support.namespaces import Hosts, namespaces_work, read_services
from tests.support.parties import fssl, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
with_namespaces = pytest.mark.skipif(not namespaces_work(), reason="needs root, iproute2 and unshare")
SMALL = {"data__partition__shards": 3, "clients_per_round": 3}


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    out = tmp_path_factory.mktemp("bed")
    fssl("compose", *toy_arguments(out, defense="eminspector", **SMALL))
    return out


def test_each_container_holds_only_its_own_key(bed):
    for name, service in read_services(DEPLOY / "compose.yaml", {}).items():
        keys = [volume for volume in service["volumes"] if not volume.startswith("run:")]
        assert name == "certs" or keys == [f"{name.replace('status', 'operator')}-tls:/srv/fssl/tls:ro"]
    for name, service in read_services(bed / "compose.yaml", {}).items():
        keys = [key for volume in service["volumes"] for key in (bed / volume.split(":")[0]).rglob("key.pem")]
        assert keys == [bed / "parties" / name / "tls/key.pem"]
    server_knows = (bed / "parties/server/settings.toml").read_text()
    assert not any(word in server_knows for word in ("malicious", "trigger", "target"))


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_the_files_are_valid(bed):
    for folder in (DEPLOY, bed):
        for files in (["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]):
            command = ["docker-compose", *(f"--file={file}" for file in files), "config"]
            output = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
            assert ("nvidia" in output) == (len(files) == 2)


@pytest.mark.cluster
@with_namespaces
def test_an_experiments_bed_gives_the_experiments_result(bed, tmp_path):
    with Hosts(bed / "compose.yaml", tmp_path / "hosts") as hosts:
        hosts.up()
        hosts.ends()
    fssl("score", bed / "run")
    local, scored = run_toy(tmp_path / "local", **SMALL), json.loads((bed / "run/summary.json").read_text())
    assert all(scored[key] == local[key] for key in ("accuracy", "asr", "asr_floor", "tpr", "fpr"))
    assert (bed / "run/model.safetensors").read_bytes() == (tmp_path / "local/model.safetensors").read_bytes()


@pytest.mark.cluster
@with_namespaces
def test_the_shipped_bed_completes_through_a_partition_that_heals(tmp_path, long):
    variables = {} if long else {"FSSL_ROUNDS": "2", "FSSL_ATTACK_START": "2"}
    with Hosts(DEPLOY / "compose.yaml", tmp_path, variables) as hosts:
        hosts.up()
        wait_until(lambda: "Round 1 of" in hosts.log("server"))
        hosts.link("honest-1", "down")
        wait_until(lambda: re.search(r"Waiting for honest-1[^,]*\(uploads: 6 in", hosts.run("status").stdout))
        if long:  # Until both ends have given the connection up for dead.
            wait_until(lambda: "Waiting for the server" in hosts.log("honest-1"))
        hosts.link("honest-1", "up")
        hosts.ends()
        records = RunFolder(hosts.volume("run")).records()
    print([(record.accuracy, [v.client for v in record.verdicts if not v.accepted]) for record in records])
    assert len(records) == (12 if long else 2) and all(len(record.verdicts) == 7 for record in records)
