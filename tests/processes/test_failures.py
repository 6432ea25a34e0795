"""No failure passes for success, and the server keeps listening while it defends."""

import json
import os
import resource
import signal
import subprocess
import urllib.request

import pytest
import torch

from fssl_common.models.weights import serialize
from fssl_common.wire import federation_pb2 as pb
from tests.support.parties import BIN, TINY, code_of, free_address, fssl, nudge, sets, wait_until
from tests.support.plugins import named
from tests.support.rounds import fresh_network

ALONE = {"defense": named("Mean"), "min_clients": 1}


def test_a_machine_out_of_memory_leaves_the_round_open_and_resumes(parties, switches):
    (switches / "no-memory").touch()
    server = parties.server(rounds=1, **ALONE)
    parties.joined(server, "site")[0].answer(nudge)
    log = server.ends(1)
    assert "allocate memory" in log and "same command" in log and "Finished" not in log
    assert not server.folder.records()
    (switches / "no-memory").unlink()
    (site,) = parties.joined(resumed := parties.server(rounds=1, **ALONE), "site")
    assert site.answer(nudge).round == 1 and site.task().kind == pb.Task.FINISHED
    assert resumed.folder.records()[0].verdicts[0].accepted


def test_rounds_that_keep_the_model_do_not_count_and_soon_stop_the_server(parties, switches):
    (switches / "reject-all").touch()
    server = parties.server(rounds=2, **ALONE)
    (site,) = parties.joined(server, "site")
    assert [site.answer(nudge).kind for _ in range(5)] == [pb.Task.TRAIN] * 5
    assert "The last 5 rounds left the model as it was: no upload was accepted" in server.ends(1)
    (switches / "reject-all").unlink()
    (site,) = parties.joined(parties.server(rounds=2, **ALONE), "site")
    assert [site.answer(nudge).round for _ in range(2)] == [6, 7] and site.task().kind == pb.Task.FINISHED


def test_a_run_in_which_nobody_trained_is_no_success(parties):
    server = parties.server(defense="fedavg", min_clients=1, rounds=1)
    (site,) = parties.joined(server, "site")
    site.answer()
    assert site.task().kind == pb.Task.FINISHED
    site.call("Leave", pb.LeaveRequest())
    assert "No round has changed the model" in server.ends(1)


def test_an_error_that_an_upload_provokes_in_admission_is_that_uploads(parties):
    server = parties.server(defense="fedavg", min_clients=1, model__encoder=named("touchy"))
    (site,) = parties.joined(server, "site")
    assert code_of(site.answer, lambda weights: weights["encoder.bias"].fill_(6)) == "INVALID_ARGUMENT"
    assert not list(server.folder.incoming.iterdir()) and "out of sorts" in server.log


def test_the_servers_own_error_in_admission_blames_nobody_leaves_no_file_and_stops_it(parties, switches):
    server = parties.server(defense="fedavg", min_clients=1, model__encoder=named("touchy"))
    (site,) = parties.joined(server, "site")
    (switches / "broken-encoder").touch()
    assert [code_of(site.answer, nudge) for _ in range(4)] == ["UNAVAILABLE"] * 4
    assert not list(server.folder.incoming.iterdir())
    code_of(site.answer, nudge)
    log = server.ends(1)
    assert "Round 1 is still open" in log and "out of sorts" in log and "Refused" not in log


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process's files")
@pytest.mark.parametrize("spare", [0, 1])
def test_a_lack_of_file_descriptors_is_never_the_clients_fault(parties, spare):
    server = parties.server(defense="fedavg", min_clients=1)
    (site,) = parties.joined(server, "site")
    model = site.download(site.task())
    pid = server.process.pid
    used, limits = set(map(int, os.listdir(f"/proc/{pid}/fd"))), resource.prlimit(pid, resource.RLIMIT_NOFILE)  # noqa: PTH208
    free = sorted(set(range(max(used) + 3)) - used)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (free[spare], limits[1]))
    assert code_of(site.upload, 1, model) in ({"UNAVAILABLE", "OK"} if spare else {"UNAVAILABLE"})
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert "Refused" not in server.log


def test_too_few_file_descriptors_for_the_clients_are_named_at_the_start(tmp_path):
    server = [
        BIN / "fssl-server",
        "--run-dir",
        tmp_path,
        "--listen",
        "127.0.0.1:0",
        "--min-clients",
        "1000",
        *sets(TINY),
    ]
    result = subprocess.run(["prlimit", "--nofile=1024:1024", *server], capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and "enough for 308 clients" in result.stderr and "ulimit -n" in result.stderr


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("encoder.1.running_var", torch.nan, "holds NaN"),
        ("encoder.1.running_var", -1, "negative variance"),
        ("encoder.0.weight", 3e38, "not finite"),
        ("encoder.10.bias", -1e4, "output is zero"),
    ],
)
def test_starting_weights_that_admission_would_refuse_start_no_run(parties, tmp_path, name, value, cause):
    weights = fresh_network().snapshot()
    weights[name].fill_(value)
    (tmp_path / "start").write_bytes(serialize(weights))
    server = parties.server("--initial-weights", tmp_path / "start", ready=False)
    server.says(cause)
    assert server.ends(3) and not server.folder.header.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_server_in_the_middle_of_its_defense(parties, switches, number):
    (switches / "busy").touch()
    server = parties.server(rounds=1, **ALONE)
    (site,) = parties.joined(server, "site")
    site.answer(nudge)
    wait_until(lambda: site.status().phase == pb.Status.AGGREGATING)
    os.kill(server.process.pid, number)
    assert "Stopped in round 1" in server.ends() and not server.folder.records()
    (switches / "busy").unlink()
    (site,) = parties.joined(parties.server(rounds=1, **ALONE), "site")
    assert site.answer(nudge).round == 1 and site.task().kind == pb.Task.FINISHED


def test_barring_and_watching_go_on_while_the_defense_works(parties, switches, tmp_path):
    (switches / "busy").touch()
    certs, metrics, names = tmp_path / "certs", free_address(), ("north", "south", "east")
    fssl("certs", "init", "--dir", certs, *(f"--client={name}" for name in names))
    server = parties.server("--tls", certs / "server", defense=named("Mean"), rounds=1, metrics=metrics)
    sites = [parties.puppet(server.address, name, certs / "clients" / name).join() for name in names]
    task, *_ = [site.answer(nudge) for site in sites]
    wait_until(lambda: sites[0].status().phase == pb.Status.AGGREGATING)

    def seconds_at_work():
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{metrics}/").read().decode()
        return float(page.partition("\nfssl_defense_running_seconds ")[2].split()[0])

    first = wait_until(seconds_at_work)
    wait_until(lambda: seconds_at_work() > first)
    status = json.loads(fssl("status", "--server", server.address, "--tls", certs / "operator", "--json"))
    assert "the defense (judging the uploads" in status["waiting_for"]
    fssl("certs", "bar", "east", "--dir", certs)
    wait_until(lambda: code_of(sites[2].download, task) == "PERMISSION_DENIED")
    (switches / "busy").unlink()
    (record,) = wait_until(server.folder.records)
    assert [verdict.client for verdict in record.verdicts] == ["north", "south"]


def test_an_emptied_token_makes_nobody_an_operator(parties, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/operator.token").write_text("\n")
    server = parties.server()
    assert not parties.puppet(server.address, "stranger").status("").operator
    assert json.loads(fssl("status", "--run-dir", server.folder.path, "--json"))["operator"]
