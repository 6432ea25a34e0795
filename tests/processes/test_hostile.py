"""Malformed uploads and out-of-order calls, thrown at one real server between honest rounds."""

import json

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fssl_common.models.weights import serialize
from fssl_common.wire import federation_pb2 as pb
from tests.support.parties import PATIENCE, code_of, upload_messages, wait_until

HONEST = ["honest-1", "honest-2", "honest-3"]
HOSTILE = [f"hostile-{number}" for number in range(25)]
METHODS = [method.name for method in pb.DESCRIPTOR.services_by_name["Federation"].methods]
REFUSALS = {"INVALID_ARGUMENT", "DATA_LOSS", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED", "UNAUTHENTICATED"}
DTYPES = [
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int32,
    torch.uint8,
    torch.bool,
    torch.float8_e4m3fn,
]
JSON = st.recursive(
    st.none() | st.integers(-(2**65), 2**65) | st.text(max_size=20) | st.sampled_from(["F4", "C64", "U64", "F8_E8M0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=4,
)


def bad_weights(draw, puppet, number, model):
    weights = safetensors.torch.load(model)
    name = draw(st.sampled_from(sorted(n for n, tensor in weights.items() if tensor.is_floating_point())))
    flaw = draw(st.sampled_from(["value", "variance", "dtype", "shape", "missing", "extra", "dead"]))
    if flaw == "value":
        value = draw(st.sampled_from([torch.nan, torch.inf, -torch.inf, 3e38, -1e30, 1e12]))
        weights[name].view(-1)[draw(st.integers(0, weights[name].numel() - 1))] = value
    elif flaw == "variance":
        weights["encoder.4.running_var"][0] = -draw(st.floats(1e-30, 10))
    elif flaw == "dtype":
        weights[name] = weights[name].to(draw(st.sampled_from(DTYPES)))
    elif flaw == "shape":
        weights[name] = draw(st.sampled_from([lambda t: t[None], lambda t: t[1:], lambda t: t[:0]]))(weights[name])
    elif flaw == "missing":
        del weights[name]
    elif flaw == "extra":
        weights["\x1b[2J\n" + draw(st.text(max_size=300))] = torch.zeros(1)
    else:
        weights["encoder.10.weight"].zero_()
        weights["encoder.10.bias"].fill_(-1)
    assert code_of(puppet.upload, number, serialize(weights)) == "INVALID_ARGUMENT"


def bad_header(draw, puppet, number, model):
    """A changed header can still be a valid one, so this may be admitted."""
    length = int.from_bytes(model[:8], "little")
    header = json.loads(model[8 : 8 + length])
    entry = header[draw(st.sampled_from(sorted(header)))]
    entry[draw(st.sampled_from(["dtype", "shape", "data_offsets"]))] = draw(JSON)
    text = json.dumps(header).encode() + b" " * draw(st.integers(0, 9))
    claimed = draw(st.just(len(text)) | st.integers(0, 2**64 - 1))
    content = claimed.to_bytes(8, "little") + text + model[8 + length :]
    assert code_of(puppet.upload, number, content) in {"INVALID_ARGUMENT", "OK"}


def bad_bytes(draw, puppet, number, model):
    at, junk = (
        draw(st.integers(0, 4000) | st.integers(0, 10**6)),
        draw(st.binary(min_size=1, max_size=40)),
    )
    content = model[:at] + junk + model[at + draw(st.sampled_from([0, len(junk), len(model)])) :]
    assert code_of(puppet.upload, number, content) in {"INVALID_ARGUMENT", "OK"}


def bad_claims(draw, puppet, number, model):
    claim = st.one_of(
        st.fixed_dictionaries({"samples": st.integers(-(2**63), 0)}),
        st.fixed_dictionaries({"size": st.integers(0, 2**64 - 1).filter(lambda size: size != len(model))}),
        st.fixed_dictionaries({"digest": st.text(min_size=1, max_size=80)}),
        st.fixed_dictionaries({"number": st.integers(1, 2**31).map(lambda ahead: number + ahead)}),
    )
    messages = upload_messages(**{"number": number, "content": model} | draw(claim))
    assert code_of(puppet.call, "UploadModel", iter(messages)) in REFUSALS


def bad_stream(draw, puppet, number, model):
    whole = upload_messages(number, model)
    parts = [*whole, pb.UploadModelRequest(), pb.UploadModelRequest(data=model * 2)]
    messages = [parts[index] for index in draw(st.lists(st.integers(0, len(parts) - 1), max_size=5))]
    code = code_of(puppet.call, "UploadModel", iter(messages))
    assert code in ({"OK"} if messages == whole else REFUSALS)


def stray_call(draw, puppet, number, model):
    """Any bytes to any method, with the client's own identity or none."""
    method = puppet.channel.stream_stream(f"/fssl.v1.Federation/{draw(st.sampled_from([*METHODS, 'Other']))}")
    requests = draw(st.lists(st.binary(max_size=30), min_size=1, max_size=2))
    metadata = draw(st.sampled_from([puppet.metadata, puppet.metadata[:1], (), puppet.metadata[::-1] * 2]))
    code = code_of(lambda: list(method(iter(requests), PATIENCE, metadata)))
    assert code not in {"DEADLINE_EXCEEDED", "UNAVAILABLE"}


MOVES = [bad_weights, bad_weights, bad_header, bad_bytes, bad_claims, bad_stream, stray_call]


@pytest.mark.timeout(3600)
def test_no_hostile_call_crashes_or_stalls_the_server(parties, long):
    server = parties.server(roster=HONEST + HOSTILE, quorum=0, rounds=10**6, absent_after=3600)
    honest, hostile = parties.joined(server, *HONEST), parties.joined(server, *HOSTILE)
    task = honest[0].task()
    model, moved, rounds = honest[0].download(task), [], []

    def finish_round():
        nonlocal task, model
        for puppet in hostile:
            code_of(puppet.call, "Leave", pb.LeaveRequest())
        for puppet in honest:
            puppet.upload(task.round, model)
        rounds.append(task.round)
        task = honest[0].task()
        model = honest[0].download(task)
        assert task.round == rounds[-1] + 1
        for puppet in hostile:
            puppet.join()

    @settings(max_examples=10_000 if long else 200, phases=["generate"])
    @given(st.data(), st.integers(0, 2**32))
    def throw(data, move):
        chosen = MOVES[move % len(MOVES)]
        chosen(data.draw, hostile[len(moved) % len(hostile)], task.round, model)
        moved.append(chosen)  # Only now: Hypothesis may abandon an example in the middle of its draws.
        if len(moved) % len(hostile) == 0:
            finish_round()

    throw()
    finish_round()
    print(f"{len(moved)} hostile calls in {len(rounds)} rounds")
    assert set(moved) == set(MOVES) and len(moved) >= (10_000 if long else 200)
    for record in server.folder.records():
        assert set(HONEST) <= {verdict.client for verdict in record.verdicts}
        assert "failed" not in (record.model_kept or "")
    assert "Traceback" not in server.log and "\x1b" not in server.log
    wait_until(lambda: not list(server.folder.incoming.iterdir()))
