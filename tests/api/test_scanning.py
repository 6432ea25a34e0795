"""One finished encoder, through the commands, through Python and as a server's first model."""

import json

import pytest
import torch

import fssl as api
from fssl_common.models.files import save_encoder
from fssl_server.defenses import finished
from tests.server.defenses.test_sentry import backdoored, scores
from tests.server.defenses.test_triggerscan import BANK, PLAN, base
from tests.support.parties import fssl
from tests.support.rounds import fresh_network, same_weights

__all__ = ["backdoored", "base"]


@pytest.fixture
def file(tmp_path, backdoored):
    save_encoder(tmp_path / "bad.safetensors", backdoored[0].weights, PLAN)
    return tmp_path / "bad.safetensors"


def test_the_scan_tells_a_backdoored_encoder_from_a_clean_one_in_a_foreign_file(tmp_path, file):
    found = json.loads(fssl("scan", file, "--data", "digits", "--json", "--evidence", tmp_path / "mark.png"))
    assert found["suspect"] is True and (tmp_path / "mark.png").exists()
    torch.save(fresh_network(PLAN).encoder.state_dict(), clean := tmp_path / "clean.pth")
    assert "name its architecture" in fssl("scan", clean, "--data", "digits", code=3)
    named = ["--set", "model.encoder=small-cnn", "--set", "model.image_size=16"]
    assert "does not rule a backdoor out" in fssl("scan", clean, "--data", "digits", *named)


@pytest.mark.slow
def test_the_repair_removes_it_and_overwrites_nothing(tmp_path, file, backdoored):
    assert "Give a new file" in fssl("repair", file, "--data", "digits", "--out", file, code=2)
    fssl("repair", file, "--data", "digits", "--out", out := tmp_path / "new/good.safetensors")
    upload, trigger = backdoored
    before, after = (scores(upload.weights | api.load_encoder(f).state_dict(), trigger) for f in (file, out))
    assert before.asr > 0.9 and after.asr < 0.2 and after.accuracy > before.accuracy - 0.02


def test_python_leaves_a_frozen_module_as_it_is(file, monkeypatch):
    monkeypatch.setattr(finished, "STEPS", 1)
    monkeypatch.setattr(finished, "SEARCH_STEPS", 1)
    module = api.load_encoder(file).requires_grad_(False)
    before = module.snapshot()
    with torch.no_grad():
        repaired = api.repair(module, BANK.images[:40])
    assert same_weights(module.snapshot(), before) and not same_weights(repaired.snapshot(), before)
    with pytest.raises(api.FsslError, match="32 different pictures"):
        api.scan(module, BANK.images[:2].repeat(20, 1, 1, 1))


def test_a_server_refuses_first_weights_in_which_it_finds_a_trigger(tmp_path, file):
    settings = {"initial_check": "scan", "model.image_size": 16}
    with pytest.raises(api.FsslError, match=r"has a backdoor.*initial_check=repair"):
        api.serve(run_dir=tmp_path / "run", listen="127.0.0.1:0", initial_weights=file, settings=settings)
