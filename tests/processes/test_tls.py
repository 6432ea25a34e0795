"""Mutual TLS, with certificates from `fssl certs`."""

import json
import shutil

import grpc
import pytest

from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.federation_pb2_grpc import FederationStub
from tests.support.parties import code_of, fssl, wait_until


@pytest.fixture
def certs(tmp_path):
    fssl("certs", "init", "--dir", tmp_path / "certs", "--client", "north", "--client", "south")
    return tmp_path / "certs"


@pytest.fixture
def server(parties, certs):
    return parties.server("--tls", certs / "server", defense="fedavg", min_clients=1, rounds=1)


def everything(puppet, task, model):
    """What the model, the status, the plan and an upload end with."""
    calls = [
        puppet.join,
        puppet.status,
        lambda: puppet.call("GetPlan", pb.GetPlanRequest()),
        lambda: puppet.download(task),
        lambda: puppet.upload(task.round, model),
    ]
    return [code_of(call) for call in calls]


def test_strangers_get_nothing(parties, server, certs, tmp_path):
    north = parties.puppet(server.address, "north", certs / "clients/north").join()
    task = north.task()
    model = north.download(task)

    fssl("certs", "init", "--dir", tmp_path / "foreign", "--client", "north")
    shutil.copy(certs / "server/ca.pem", tmp_path / "foreign/clients/north")
    foreign = parties.puppet(server.address, "north", tmp_path / "foreign/clients/north")
    plain, anonymous = (parties.puppet(server.address, "north") for _ in range(2))
    trusting = grpc.ssl_channel_credentials((certs / "server/ca.pem").read_bytes())
    anonymous.stub = FederationStub(grpc.secure_channel(server.address, trusting, [("grpc.enable_http_proxy", 0)]))
    for stranger in (foreign, plain, anonymous):
        assert set(everything(stranger, task, model)) == {"UNAVAILABLE"}

    # With north's id and even its token.
    for folder in ("clients/south", "operator"):
        assert set(everything(parties.puppet(server.address, "north", certs / folder), task, model)) == {
            "PERMISSION_DENIED"
        }
    assert code_of(parties.puppet(server.address, "operator", certs / "operator").join) == "PERMISSION_DENIED"

    assert "Did you mean 'north'" in fssl("certs", "bar", "nroth", "--dir", certs, code=2)
    fssl("certs", "bar", "north", "--dir", certs)
    wait_until(lambda: code_of(north.status) != "OK")
    assert set(everything(north, task, model)) == {"PERMISSION_DENIED"}
    assert not server.folder.records()

    fssl("certs", "bar", "north", "--dir", certs / "server", "--lift")
    wait_until(lambda: code_of(north.status) == "OK")
    assert set(everything(north, task, model)) == {"OK"}


def test_records_are_for_the_operators_certificate(parties, server, certs):
    parties.puppet(server.address, "north", certs / "clients/north").join().task()

    def status(folder):
        return json.loads(fssl("status", "--server", server.address, "--tls", certs / folder, "--json"))

    assert status("operator")["awaited"] == ["north"]
    for folder in ("clients/north", "server"):
        assert status(folder)["round"] == 1 and not status(folder)["clients"] and not status(folder)["awaited"]


def test_a_site_keeps_its_key_is_renewed_and_trains(parties, server, certs, tmp_path):
    site = tmp_path / "site"
    fssl("certs", "request", "operator", "--out", site)
    fssl("certs", "sign", site / "request.pem", "--id", "east", "--dir", certs)
    assert "exists" in fssl("certs", "add", "east", "--dir", certs, code=2)
    fssl("certs", "renew", "east", "--dir", certs)
    assert not (certs / "clients/east/key.pem").exists()
    shutil.copytree(certs / "clients/east", site, dirs_exist_ok=True)
    assert "is for east, not west" in parties.client(server.address, "west", "--tls", site).ends(2)
    parties.client(server.address, "east", "--tls", site).ends()
    assert server.folder.records()[0].selected == ["east"]
    assert all(key.stat().st_mode & 0o077 == 0 for key in tmp_path.rglob("key.pem"))


def test_mismatches_are_explained(parties, certs, tmp_path):
    server = parties.server("--tls", certs / "server", listen="127.0.0.2:0")
    north = ("north", "--tls", certs / "clients/north")
    assert "does not cover the address" in parties.client(server.address, *north).ends(5)
    parties.client(server.address, "north").says("wants --tls")
    fssl("certs", "server", "--host", "127.0.0.2", "--dir", certs)
    server = parties.server("--tls", certs / "server", listen="127.0.0.2:0", run="again")
    parties.client(server.address, *north).says("Joined")

    fssl("certs", "init", "--dir", tmp_path / "foreign", "--client", "north")
    foreign = parties.client(server.address, "north", "--tls", tmp_path / "foreign/clients/north")
    assert "another authority" in foreign.ends(5)
    assert "does not use TLS" in parties.client(parties.server(run="plain").address, *north).ends(5)
    assert "not server" in parties.server("--tls", certs / "clients/north", ready=False).ends(2)
