"""A run knows its algorithm, and keeps its last healthy model."""

from pathlib import Path

import pytest

from fssl_common.errors import RunFolderError
from fssl_common.settings.layers import nest
from fssl_server.defenses.rules.norm_clip import NormClip
from fssl_server.rounds.federation import open_federation
from fssl_server.settings import server_settings
from tests.support.parties import TINY, fssl
from tests.support.rounds import BRIEF
from tests.support.runs import run_here

CLIPPED = {"defense": "norm-clip", "defense.bound": 1}


def test_defaults_and_revisions_are_recorded_and_a_change_of_them_is_announced(tmp_path, monkeypatch, caplog):
    resolved = run_here(tmp_path, 1, **CLIPPED).read_header()["resolved"]
    assert (resolved["defense.steering"], resolved["revision.defense"], resolved["device"]) == (False, 1, "cpu")
    assert not run_here(tmp_path, 2, **CLIPPED, **{"defense.steering": False}).read_header()["changes"]
    monkeypatch.setattr(NormClip, "revision", 2)
    (change,) = run_here(tmp_path, 3, **CLIPPED).read_header()["changes"]
    assert (change["after_round"], change["changed"]) == (2, ["revision.defense was 1 and is now 2"])
    assert "revision.defense was 1 and is now 2" in caplog.text
    with pytest.raises(RunFolderError, match=r"defense\.steering was False and is now True"):
        run_here(tmp_path, 4, **CLIPPED, **{"defense.steering": True})


def test_a_new_secret_replaces_the_old_file_but_only_once_it_is_accepted(tmp_path):
    folder = run_here(tmp_path, 1, secret="old")
    with pytest.raises(RunFolderError, match="--change-settings"):
        run_here(tmp_path, 2, secret="new")
    assert folder.secret.read_text() == "old"
    run_here(tmp_path, 2, change_settings=True, secret="new")
    assert len(run_here(tmp_path, 3).records()) == 3 and folder.secret.read_text() == "new"


def test_the_last_healthy_model_outlives_any_number_of_ailing_ones(tmp_path, caplog):
    def fade(weights):
        weights["encoder.10.weight"].mul_(0.05 if weights["encoder.10.weight"][0] == 1 else 0.99)

    def lift(weights):
        weights["encoder.10.bias"].add_(0.01)

    run_here(tmp_path, 2, lift, keep_models=1)
    folder = run_here(tmp_path, 6, fade, keep_models=1)
    assert all("the model is ailing" in record.remark for record in folder.records()[2:])
    assert folder.kept_models() == [0, 2, 4, 5, 6] and "--to 2" in caplog.text


def test_a_fall_below_the_first_model_is_told_and_the_best_model_stays(tmp_path, caplog):
    def blind(weights):
        weights["encoder.0.weight"][2:].mul_(0.001)
        weights["encoder.0.weight"][:2].add_(0.01)

    run, watched = tmp_path / "run", {"monitor_data": "digits", "keep_models": 1, "health_check": False}
    caplog.set_level("INFO")
    run_here(run, 1, loss=2.5, **watched)
    folder = run_here(run, 4, blind, loss=float("nan"), **watched)
    first, *later = folder.records()
    assert (first.claimed_loss, first.remark, later[-1].claimed_loss) == (2.5, None, None)
    assert "has fallen from" in later[-1].remark and "has fallen from" in caplog.text and "At this pace" in caplog.text
    assert (
        folder.best_round() in (0, 1)
        and folder.best_model.read_bytes() == folder.model(folder.best_round()).read_bytes()
    )
    assert "has fallen from" in Path(fssl("report", run).strip()).read_text()
    fssl("rollback", run, "--to", 0)
    assert not folder.best_model.exists()


def test_the_best_model_outlives_other_monitor_images_and_a_damaged_twin(tmp_path):
    folder = run_here(tmp_path, 3)
    records, best = folder.records(), folder.model(1).read_bytes()
    for record, figures in zip(records, [(0.5, 0.9), (0.501, 0.6), (0.501, 0.6)], strict=True):
        record.first_accuracy, record.accuracy = figures
    folder.log.write_text("".join(record.model_dump_json() + "\n" for record in records))
    folder.recover()
    folder.prune(0, 9)
    assert folder.kept_models() == [0, 1, 3]
    folder.model(1).write_text("rot")
    folder.recover()
    assert folder.best_model.read_bytes() == best


def test_a_run_that_began_under_the_former_default_resumes_under_it(tmp_path):
    unnamed = {key: value for key, value in TINY.items() if key != "defense"} | {"run_dir": tmp_path}
    for given in (unnamed | {"defense": "triggerscan"}, unnamed):
        with open_federation(server_settings(nest(given))) as federation:
            assert federation.defense_name == "triggerscan"
    with open_federation(server_settings(nest(unnamed | {"run_dir": tmp_path / "new"}))) as federation:
        assert federation.defense_name == "sentry"


def test_a_resumed_run_remembers_all_that_the_default_defense_did(tmp_path):
    default = {"defense": "sentry", "secret": "same", "inspection.data": "digits", "inspection.images": 12}
    default |= {f"defense.{key}": value for key, value in BRIEF["sentry"].items()}

    def train(weights):
        weights["encoder.0.weight"].mul_(1.01)

    straight = run_here(tmp_path / "straight", 2, train, **default)
    run_here(tmp_path / "resumed", 1, train, **default)
    resumed = run_here(tmp_path / "resumed", 2, train, **default)
    assert any(key.startswith("repair/") for key in resumed.read_state(resumed.records()[0]))
    assert resumed.state(2).read_bytes() == straight.state(2).read_bytes()
    assert resumed.model(2).read_bytes() == straight.model(2).read_bytes()
