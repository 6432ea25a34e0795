"""A real server process, and clients that the tests drive by hand."""

import json
import os
import queue
import signal
import urllib.request

import pytest
import safetensors.torch
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from fssl_common.models.weights import read_weights, serialize
from fssl_common.wire import federation_pb2 as pb
from tests.support.parties import code_of, free_address, fssl, upload_messages, wait_until
from tests.support.rounds import same_weights


def nudge(amount):
    return lambda weights: weights["head.3.bias"].add_(amount)


def held_upload(puppet, messages):
    """Sends the messages, and then keeps the stream open."""
    feed = queue.Queue()
    for message in messages:
        feed.put(message)
    call = puppet.stub.UploadModel.future(iter(feed.get, None), metadata=puppet.metadata)
    call.add_done_callback(lambda _: feed.put(None))
    return call


def test_a_resnet_travels_bit_for_bit(parties):
    server = parties.server(defense="fedavg", min_clients=1, rounds=1, model__encoder="resnet18")
    (only,) = parties.joined(server, "only")
    first = only.download(only.task())
    assert len(first) > 40e6 and first == server.folder.model(0).read_bytes()
    only.upload(1, first)
    assert only.download(only.task()) == first


def test_an_identical_retry_counts_once_and_another_upload_is_refused(parties):
    server = parties.server(defense="fedavg", min_clients=2, rounds=2)
    (a, b), late = parties.joined(server, "a", "b"), parties.puppet(server.address, "late")
    model = a.download(a.task())
    weights = safetensors.torch.load(model)
    nudge(0.01)(weights)
    assert code_of(late.upload, 1, model) == "UNAUTHENTICATED"
    assert code_of(late.join().upload, 1, model) == "FAILED_PRECONDITION"
    assert code_of(a.upload, 2, model) == "FAILED_PRECONDITION"
    assert [code_of(a.upload, 1, model) for _ in range(2)] == ["OK", "OK"]
    assert code_of(a.upload, 1, serialize(weights)) == "FAILED_PRECONDITION"
    b.answer()
    (record,) = wait_until(server.folder.records)
    assert a.task().round == 2 and code_of(a.upload, 1, model) == "OK"
    assert [verdict.client for verdict in record.verdicts] == ["a", "b"]
    assert {refusal.client: refusal.count for refusal in record.refusals} == {"a": 2, "late": 1}


def test_nobody_acts_under_a_live_id(parties):
    server = parties.server(defense="fedavg", min_clients=1)
    (owner,) = parties.joined(server, "site")
    task, thief = owner.task(), parties.puppet(server.address, "site", token="a-token-of-my-own")
    assert code_of(thief.join) == "ALREADY_EXISTS"
    assert code_of(thief.download, task) == code_of(thief.upload, 1, owner.download(task)) == "UNAUTHENTICATED"
    assert code_of(thief.call, "Leave", pb.LeaveRequest()) == "UNAUTHENTICATED"


def test_ids_and_calls_in_flight_are_limited(parties):
    server = parties.server()
    for name in ("../escape", "x" * 65, "=SUM(1)", "[red]", "", "-flag"):
        assert code_of(parties.puppet(server.address, name).join) == "INVALID_ARGUMENT"
    greedy, other = parties.joined(server, "greedy", "other")
    calls = [greedy.stub.WaitForTask.future(pb.WaitForTaskRequest(), metadata=greedy.metadata) for _ in range(5)]
    assert wait_until(lambda: [call.code().name for call in calls if call.done()]) == ["RESOURCE_EXHAUSTED"]
    assert code_of(other.call, "Heartbeat", pb.HeartbeatRequest()) == "OK"


def test_an_upload_counts_after_a_stalled_a_cut_and_a_damaged_one(parties):
    server = parties.server(defense="fedavg", min_clients=1, limits__stall_seconds=1)
    (site,) = parties.joined(server, "site")
    model = site.download(site.task())
    messages = upload_messages(1, model)
    assert held_upload(site, messages[:2]).code().name == "DEADLINE_EXCEEDED"
    assert code_of(site.call, "UploadModel", iter(messages[:2])) == "DATA_LOSS"
    assert code_of(site.call, "UploadModel", iter(upload_messages(1, model, digest="0" * 64))) == "DATA_LOSS"
    cut = held_upload(site, messages[:2])
    wait_until(lambda: list(server.folder.incoming.iterdir()))
    cut.cancel()
    wait_until(lambda: code_of(site.upload, 1, model) == "OK")
    assert wait_until(server.folder.records)[0].verdicts[0].accepted
    wait_until(lambda: not list(server.folder.incoming.iterdir()))


def test_an_oversized_upload_is_refused_on_its_header_alone(parties):
    server = parties.server(defense="fedavg", min_clients=1)
    (site,) = parties.joined(server, "site")
    call = held_upload(site, upload_messages(site.task().round, b"", size=10**12))
    assert call.code().name == "INVALID_ARGUMENT" and "not 1000000000000" in call.details()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_client_holds_a_round_only_until_the_deadline(parties, fate):
    server = parties.server(defense="fedavg", min_clients=4, deadline=1.5, rounds=2)
    victim = parties.client(server.address, "victim")
    victim.says("Joined")
    os.kill(victim.process.pid, fate)
    others = parties.joined(server, "a", "b", "c")
    for _ in range(2):
        for other in others:
            other.answer()
    assert others[0].task().kind == pb.Task.FINISHED
    assert [record.missing for record in server.folder.records()] == [["victim"], ["victim"]]


def test_a_slow_client_is_told_to_stop_and_a_restarted_one_counts_once(parties):
    server = parties.server(
        defense="fedavg", min_clients=4, deadline=1.5, rounds=1, absent_after=2, training__epochs=10000
    )
    first = parties.client(server.address, "slow")
    first.says("Joined")
    first.kill()
    second = parties.client(server.address, "slow")
    second.says("Joined")
    for other in parties.joined(server, "a", "b", "c"):
        other.answer()
    assert "the round went on without this client" in second.ends()
    assert server.folder.records()[0].selected == ["a", "b", "c", "slow"]


def test_only_the_operator_sees_records_and_a_repeated_rejection_is_warned_of(parties):
    metrics = free_address()
    server = parties.server(defense="krum", rounds=6, metrics=metrics, log_format="json")
    puppets = parties.joined(server, "a", "b", "odd")
    for _ in range(5):
        for puppet, amount in zip(puppets, (0.001, 0.002, 0.02), strict=True):
            puppet.answer(nudge(amount))
    puppets[0].answer()
    assert puppets[2].status("guess") == pb.Status(phase=pb.Status.TRAINING, round=6, rounds=6)
    status = json.loads(fssl("status", "--run-dir", server.folder.path, "--json"))
    assert status["awaited"] == ["b", "odd"] and status["clients"][2]["rejected"] == 5
    assert "Waiting for b, odd" in fssl("status", "--run-dir", server.folder.path)
    entries = [json.loads(line) for line in server.log.splitlines()]
    assert any(e["level"] == "warning" and "odd was left out of its last 5" in e["message"] for e in entries)
    assert sum("record" in entry for entry in entries) == 5
    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{metrics}/").read().decode()
    assert 'fssl_uploads_total{outcome="rejected"} 10.0' in page and "odd" not in page


def test_health_and_reflection(parties):
    channel = parties.puppet(parties.server().address, "probe").channel
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="fssl.v1.Federation"))
    assert answer.status == answer.SERVING
    assert "fssl.v1.Federation" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_slow_defense_drops_nobody_and_blocks_no_status_call(parties):
    server = parties.server(defense="fltrust", min_clients=1, training__epochs=250, absent_after=0.5, rounds=2)
    (site,) = parties.joined(server, "site")
    site.answer(nudge(0.01))
    wait_until(lambda: site.status().phase == pb.Status.AGGREGATING)
    assert site.status().phase == pb.Status.AGGREGATING
    assert site.task().round == 2


def test_a_second_server_takes_neither_the_port_nor_the_folder(parties):
    first = parties.server()
    assert "the port is taken" in parties.server(run="other", listen=first.address, ready=False).ends(5)
    assert "Another server is using" in parties.server(ready=False).ends(4)
    assert "Give --tls" in parties.server(listen="0.0.0.0:0", ready=False).ends(2)


def test_the_server_starts_from_given_weights_and_monitors_accuracy(parties, tmp_path):
    weights = read_weights(parties.server(run="donor", seed=5).folder.model(0))
    published = {name.removeprefix("encoder."): t for name, t in weights.items() if name.startswith("encoder.")}
    (tmp_path / "own.safetensors").write_bytes(serialize(published | {"fc.weight": torch.ones(3)}))
    server = parties.server(
        "--initial-weights",
        tmp_path / "own.safetensors",
        "--monitor-data",
        "digits",
        defense="fedavg",
        min_clients=1,
    )
    started = read_weights(server.folder.model(0))
    assert same_weights(published, {name: started[f"encoder.{name}"] for name in published})
    parties.joined(server, "site")[0].answer()
    assert wait_until(server.folder.records)[0].accuracy > 0.5


def in_lanes(number, content, lanes):
    streams = [upload_messages(number, content)[:1] for _ in range(lanes)]
    for lane, stream in enumerate(streams):
        stream[0].header.lane, stream[0].header.lanes = lane, lanes
        stream += [pb.UploadModelRequest(data=content[at : at + 5000]) for at in range(0, len(content), 5000)][
            lane::lanes
        ]
    return streams


def codes_of_lanes(puppet, streams):
    calls = [puppet.stub.UploadModel.future(iter(stream), metadata=puppet.metadata) for stream in streams]
    return {call.code().name for call in calls}


def test_an_upload_in_lanes_is_one_upload(parties):
    server = parties.server(defense="fedavg", min_clients=1, limits__stall_seconds=3)
    (site,) = parties.joined(server, "site")
    task = site.task()
    weights = safetensors.torch.load(site.download(task))
    nudge(0.01)(weights)
    upload = serialize(weights)
    assert codes_of_lanes(site, in_lanes(1, upload, task.lanes + 1)[:1]) == {"RESOURCE_EXHAUSTED"}
    assert codes_of_lanes(site, in_lanes(1, upload, 3)[:2]) == {"DATA_LOSS"}
    assert codes_of_lanes(site, in_lanes(1, upload[:-5000], task.lanes)) == {"INVALID_ARGUMENT"}
    assert codes_of_lanes(site, in_lanes(1, upload, task.lanes)[::-1]) == {"OK"}
    (record,) = wait_until(server.folder.records)
    assert record.refusals[0].count == 3
    assert torch.allclose(read_weights(server.folder.model(1))["head.3.bias"], weights["head.3.bias"])
