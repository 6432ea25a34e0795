"""The server, `fssl inspect` and `fssl.Aggregator` on one round. The adapters' tests compare theirs with the last."""

import json

import pytest
import safetensors.torch
import torch

import fssl as api
from fssl_common.models.files import read_plan
from fssl_common.models.weights import read_weights
from fssl_server.storage.run_folder import RunFolder
from tests.support.experiments import run_toy
from tests.support.parties import fssl
from tests.support.rounds import BRIEF, fresh_network


@pytest.mark.parametrize("name", ["sentry", "eminspector"])
def test_they_agree_and_a_nan_costs_the_others_nothing(tmp_path, name):
    own = {f"defense.{key}": value for key, value in BRIEF.get(name, {}).items()}
    run_toy(tmp_path, defense=name, rounds=1, record_uploads="true", attack__name="full-budget", **own)
    folder = RunFolder(tmp_path)
    recording, expected = folder.recording(1), {v.client: v.accepted for v in folder.records()[0].verdicts}
    assert any(expected.values()) and (name == "sentry" or not all(expected.values()))
    base = read_weights(recording / "global.safetensors")
    broken = base | {"encoder.0.weight": base["encoder.0.weight"] * torch.nan}
    safetensors.torch.save_file(broken, recording / "uploads/broken.safetensors")

    inspected = json.loads(fssl("inspect", tmp_path, "--json"))
    assert {verdict["client"]: verdict["accepted"] for verdict in inspected["verdicts"]} == expected
    module, images = fresh_network(read_plan(folder.newest_model)), read_weights(folder.inspection)["images"]
    aggregator = api.Aggregator(module, images, name, own | {"secret": folder.read_secret()})
    verdicts = aggregator.aggregate(base, {p.stem: read_weights(p) for p in recording.glob("uploads/*")}).verdicts
    assert {client: verdict.accepted for client, verdict in verdicts.items()} == expected | {"broken": False}
