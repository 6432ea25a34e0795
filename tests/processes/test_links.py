"""Slow links and proxies."""

import re
import subprocess
import sys
import time
from pathlib import Path

import grpc
import pytest

from fssl_client import connection
from fssl_common.models.weights import read_weights
from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.chunks import cut
from tests.support.parties import PATIENCE, fssl, wait_until
from tests.support.relays import relay

PROTO = Path(__file__).parents[2] / "proto/fssl/v1/federation.proto"


def test_a_client_reaches_its_server_through_https_proxy(parties, tmp_path, monkeypatch):
    fssl("certs", "init", "--dir", tmp_path / "certs", "--host", "fssl.invalid", "--client", "north")
    server = parties.server("--tls", tmp_path / "certs/server", defense="fedavg", min_clients=1, rounds=1)
    with relay(server.address, proxy=True) as (proxy, requests):
        for name in ("grpc_proxy", "no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("https_proxy", f"http://{proxy}")
        flags = ("--tls", tmp_path / "certs/clients/north", "--set", "give_up_after=20")
        parties.client("fssl.invalid:443", "north", *flags).ends()
    assert requests[0].startswith("CONNECT fssl.invalid:443") and len(server.folder.records()) == 1


@pytest.mark.slow
def test_at_25_kb_a_second_an_upload_arrives_and_the_client_stays_present(parties):
    server = parties.server(defense="fedavg", min_clients=1, rounds=1)
    with relay(server.address, bytes_per_second=25_000) as (address, _):
        client = parties.client(address, "far")
        client.says("Joined")
        watcher, token = parties.puppet(server.address, "watcher"), server.folder.path / "operator.token"
        for _ in range(PATIENCE * 2):
            if server.folder.records():
                break
            assert watcher.status(token.read_text()).clients[0].present
            time.sleep(0.5)
        (record,) = server.folder.records()
        assert not record.refusals and "Waiting for the server" not in client.log


def test_the_proto_lists_every_code_that_our_client_retries():
    listed = re.search(r"//   (UNAVAILABLE.*)\n// +Try again", PROTO.read_text())[1]
    assert set(listed.split(", ")) == {code.name for code in connection._PASSING}


def test_a_client_needs_no_module_that_windows_lacks():
    script = (
        "import sys, filelock, torch, psutil\n"  # These choose their own by the platform.
        "sys.modules.update(fcntl=None, resource=None, pwd=None, termios=None)\n"
        "import fssl_client.cli, fssl_client.session, fssl_common.data.named, fssl_server.operator.certificates"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_client_on_a_long_link_uploads_in_several_lanes(parties, monkeypatch):
    server, lanes = parties.server(defense="fedavg", min_clients=1, rounds=1, model__encoder="resnet18"), set()
    monkeypatch.setattr(connection, "cut", lambda *arguments: lanes.add(arguments[2]) or cut(*arguments))
    with relay(server.address, round_trip=0.2) as (address, _):
        link = connection.Connection(address, "far")
        link.join()
        task = link.next_task()
        link.upload(1, link.download(task.model), 1)
        link.close()
    (record,) = wait_until(server.folder.records)
    assert len(lanes) > 1 and record.verdicts[0].sha256 == task.model.sha256 and not record.refusals


def test_updates_in_bfloat16_give_nearly_the_same_model(parties):
    servers = [
        parties.server(run=str(half), defense="fedavg", min_clients=1, rounds=1, training__bfloat16_updates=half)
        for half in (False, True)
    ]
    whole = parties.joined(servers[1], "whole")[0]
    with pytest.raises(grpc.RpcError, match="an upload of this model has"):
        whole.answer()
    whole.call("Leave", pb.LeaveRequest())
    for client in [parties.client(server.address, "north") for server in servers]:
        client.ends()
    first, exact, rounded = (read_weights(servers[s].folder.model(n)) for s, n in ((0, 0), (0, 1), (1, 1)))
    for name in ("encoder.3.weight", "head.0.weight"):
        assert 0 < (exact[name] - rounded[name]).norm() < (exact[name] - first[name]).norm() / 256
