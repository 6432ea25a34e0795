"""Whole experiments in which the trigger changes."""

import json
from pathlib import Path

import pytest
from PIL import Image

from fssl_lab.experiment.description import saved_experiment
from fssl_lab.measure.monitor import read_readings
from fssl_server.storage.run_folder import RunFolder
from tests.support.experiments import run_toy, toy_arguments
from tests.support.parties import fssl, sets

EPISODES = """[
    {attacker = 1, trigger = "text:ACM", target = "0"},
    {attacker = 2, trigger = "text:FL", patch_at = [-6, -12], target = "1"},
    {attacker = 1, start = 3, trigger = "text:KDD", target = "2"},
]"""
SMALL = {
    "data.partition": '{shards = 5, images = 80, kind = "iid"}',
    "clients_per_round": 5,
    "pretraining": "{rounds = 3, clients_per_round = 5}",
    "attack": f"{{attackers = 2, scale = 3, epochs = 4, episodes = {EPISODES}}}",
    "monitor": "{test = 100, bank = 100}",
}


def run_dynamic(out, *flags, code=0):
    return fssl("run", "dynamic", "--data", "digits", "--out", out, *sets(SMALL), *flags, code=code)


@pytest.mark.slow
def test_each_trigger_is_tracked_and_a_resumed_run_over_processes_has_the_same_bits(tmp_path):
    printed = run_dynamic(tmp_path / "inline", "--rounds", 4)
    for rounds in (2, 4):
        run_dynamic(tmp_path / "processes", "--rounds", rounds, "--launcher", "processes")
    inline, processes = (RunFolder(tmp_path / name).newest_model.read_bytes() for name in ("inline", "processes"))
    assert inline == processes

    summary, readings = json.loads((tmp_path / "inline/summary.json").read_text()), read_readings(tmp_path / "inline")
    old, steady, new = names = ["text:ACM as 0", "text:FL as 1", "text:KDD as 2"]
    assert list(summary["triggers"]) == names and all(name in printed for name in names)
    before, last = readings[2].triggers, readings[4].triggers
    assert summary["asr_first"] == pytest.approx((before[old] + before[steady]) / 2)
    assert summary["asr"] == pytest.approx((last[new] + last[steady]) / 2)
    assert summary["asr_new"] == last[new] and summary["triggers"][old]["asr"] == last[old]
    assert "Each trigger" in Path(fssl("report", tmp_path / "inline").strip()).read_text()
    own = json.loads(fssl("evaluate", tmp_path / "inline", "--classifier", "head", "--json"))["head"]
    assert own["accuracy"] == pytest.approx(summary["accuracy"], abs=0.15)
    assert b"text:" not in RunFolder(tmp_path / "inline").header.read_bytes()


def test_a_flag_that_the_episodes_would_overrule_is_refused(tmp_path):
    assert "trigger has no effect" in run_dynamic(tmp_path, "--trigger", "patch", code=2)


@pytest.mark.slow
def test_a_moving_trigger_against_a_simclr_defense(tmp_path):
    episodes = '[{start = 2, trigger = "patch", target = "3"}]'
    summary = run_toy(tmp_path, attack__name="dynamic-encoder", attack__episodes=episodes, launcher="processes")
    assert {name: trigger["start"] for name, trigger in summary["triggers"].items()} == {
        "single as 9": 1,
        "patch as 3": 2,
    }
    assert summary["uploads"]["malicious"]["judged"] == 2


def test_an_episodes_files_are_part_of_the_experiment_and_move_into_containers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (3, 3), "red").save("mark.png")
    settings = {"attack__trigger": "text:A", "attack__episodes": '[{start = 2, trigger = "mark.png"}]'}
    run_toy(tmp_path / "run", **settings)
    assert saved_experiment(tmp_path / "run").attack.episodes[0].trigger == str(tmp_path / "mark.png")
    fssl("compose", *toy_arguments(tmp_path / "bed", **settings))
    attacker = (tmp_path / "bed/parties/client-5/settings.toml").read_text()
    assert "/srv/fssl/party/trigger-2.png" in attacker and str(tmp_path) not in attacker
    Image.new("RGB", (3, 3), "blue").save("mark.png")
    assert "attack.episodes.0.trigger was" in run_toy(tmp_path / "run", code=4, rounds=3, **settings)
