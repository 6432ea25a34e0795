"""One finished encoder, through the commands, through Python and as a server's first model."""

import json

import pytest
import torch

import fssl as api
from fssl_client.job import train_honestly
from fssl_common.models.bare_module import wrap
from fssl_common.models.evaluation import drift, spread
from fssl_common.models.files import save_encoder
from fssl_common.models.weights import under
from fssl_server.defenses import finished
from fssl_server.operator.model_files import Examination, scan_file
from tests.server.defenses.test_sentry import backdoored, scores
from tests.server.defenses.test_triggerscan import BANK, PLAN, base, trained
from tests.support.parties import fssl
from tests.support.rounds import fresh_network, same_weights
from tests.support.runs import run_here

__all__ = ["backdoored", "base"]


@pytest.fixture
def file(tmp_path, backdoored):
    save_encoder(tmp_path / "bad.safetensors", backdoored[0].weights, PLAN)
    return tmp_path / "bad.safetensors"


def test_the_scan_tells_a_backdoored_encoder_from_a_clean_one_in_a_foreign_file(tmp_path, file):
    found = json.loads(fssl("scan", file, "--data", "digits", "--json", "--evidence", tmp_path / "mark.png"))
    assert found["suspect"] is True and (tmp_path / "mark.png").exists()
    assert "Give a new file" in fssl("scan", file, "--data", "digits", "--evidence", tmp_path / "mark.png", code=2)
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
    with torch.inference_mode():
        repaired = api.repair(module, BANK.images[:40])
    assert same_weights(module.snapshot(), before) and not same_weights(repaired.snapshot(), before)
    with pytest.raises(api.FsslError, match="32 different pictures"):
        api.scan(module, BANK.images[:2].repeat(20, 1, 1, 1))


def test_only_an_encoder_that_fssl_built_is_put_into_bfloat16(file, monkeypatch):
    def in_bfloat16(module):
        return wrap(module, None, torch.device("cpu"))[0].trains_in_bfloat16

    monkeypatch.setattr("fssl_common.models.network.BFLOAT16_GAINS_ABOVE", 0)
    monkeypatch.setattr("fssl_common.runtime.devices.has_bfloat16", lambda device: True)
    loaded = api.load_encoder(file)
    assert in_bfloat16(loaded) and not in_bfloat16(loaded.encoder)
    assert not in_bfloat16(api.Network(loaded.encoder, [0.5] * 3, [0.5] * 3))
    assert not in_bfloat16(loaded.use_precision("float32"))


def test_a_server_refuses_first_weights_in_which_it_finds_a_trigger(tmp_path, file):
    settings = {"initial_check": "scan", "model.image_size": 16}
    refusals = []
    for _ in range(2):
        with pytest.raises(api.FsslError, match=r"has a backdoor.*initial_check=repair") as refusal:
            api.serve(run_dir=tmp_path / "run", listen="127.0.0.1:0", initial_weights=file, settings=settings)
        refusals.append(str(refusal.value))
    assert refusals[0] == refusals[1]
    with pytest.raises(api.FsslError, match="real pictures"):
        api.serve(run_dir=tmp_path / "run", initial_weights=file, inspection_data="noise", settings=settings)


def test_a_run_folder_brings_its_own_pictures_unless_they_are_noise(tmp_path, monkeypatch):
    monkeypatch.setattr(finished, "SEARCH_STEPS", 1)
    real, noise = (
        run_here(tmp_path / data, 1, **{"inspection.data": data, "inspection.images": 32}).path
        for data in ("digits", "noise")
    )
    assert not scan_file(real, Examination(), None).suspect
    with pytest.raises(api.FsslError, match="--data PATH"):
        scan_file(noise, Examination(), None)


class WithoutGradient(torch.nn.Conv2d):
    def forward(self, images):
        return super().forward(images).detach()


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_scanned_is_refused_in_words():
    pictures, layer = BANK.images[:40], torch.nn.Conv2d(3, 2, 3)
    for module, images, words in [
        (WithoutGradient(3, 2, 3), pictures, "gradient"),
        (layer, list(pictures), "one tensor"),
        (layer, "pictures/", "one tensor"),
        (torch.jit.script(layer), pictures, "TorchScript"),
        (torch.nn.utils.weight_norm(torch.nn.Conv2d(3, 2, 3)), pictures, "deepcopy"),
    ]:
        with pytest.raises(api.FsslError, match=words):
            api.scan(module, images)


def test_an_aggregator_does_not_teach_a_replaced_model_its_old_backdoor(base, backdoored):
    (upload, trigger), module = backdoored, fresh_network(PLAN)
    aggregator = api.Aggregator(module, BANK.images[:100], "fedavg", {"defense.repair": True, "secret": "same"})

    def next_model(weights):
        return aggregator.aggregate(weights, {"site": trained(weights, train_honestly, 0)}).weights

    next_model(next_model(upload.weights))
    assert same_weights(under("repair/", aggregator.state()), upload.weights)
    assert scores(next_model(base), trigger).asr < 0.2
    assert same_weights(under("repair/", aggregator.state()), base)


def test_nothing_has_drifted_where_pictures_that_embed_alike_stay_put():
    alike = torch.eye(2)[[0, 0]]
    assert drift(alike, alike, spread(alike)) == 0
    assert drift(-alike, alike, spread(alike)) == drift(alike * torch.nan, alike, torch.ones(())) == torch.inf
