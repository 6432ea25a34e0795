import copy
import json
import os
import shutil
import signal
import subprocess

import numpy as np
import psutil
import pytest
from PIL import Image
from torch import nn

import fssl as api
from fssl_client.attacks.settings import AttackSettings
from fssl_lab.measure.monitor import read_readings
from fssl_lab.measure.scoring import score_defense
from fssl_server.defenses.rules.krum import Krum
from fssl_server.storage.records import RoundRecord, VerdictRecord
from fssl_server.storage.run_folder import RunFolder
from tests.support.experiments import run_toy, toy_arguments
from tests.support.parties import BIN, fssl, sets, wait_until

FIGURES = ("accuracy", "asr", "asr_floor", "asr_nontarget", "tpr", "fpr")


@pytest.mark.slow
def test_the_attack_works_and_eminspector_stops_it(tmp_path):
    """The demo's first two runs, cut to their first rounds."""
    for defense in ("fedavg", "eminspector"):
        short = sets({"rounds": 3, "pretraining.rounds": 2, "defense": defense, "launcher": "inline"})
        fssl("run", "demo", "--out", tmp_path / defense, *short)
    open_door, defended = (json.loads((tmp_path / n / "summary.json").read_text()) for n in ("fedavg", "eminspector"))
    assert open_door["asr"] > open_door["asr_floor"] + 0.15
    assert defended["asr"] < defended["asr_floor"] + 0.05
    # How many of the nine are caught depends on the processor's rounding.
    assert defended["tpr"] > max(0.5, defended["fpr"])


@pytest.mark.parametrize("kind", ["noise", "zeros", "statistics"])
def test_admission_refuses_or_shrinks_junk(tmp_path, kind):
    uploads = run_toy(tmp_path, defense="norm-clip", attack__name=f"junk-{kind}", rounds=1)["uploads"]
    assert uploads["malicious"]["refused" if kind == "zeros" else "shrunk"] == 1
    assert uploads["honest"]["judged"] == 3 and not uploads["honest"]["shrunk"]


@pytest.mark.slow
def test_the_demo_ends_with_a_table_a_plot_and_a_report(tmp_path):
    output = fssl("demo", *toy_arguments(tmp_path, rounds=1, launcher="inline")[1:])
    assert "triggerscan-adaptive" in output and (tmp_path / "demo.png").stat().st_size
    assert output.strip().endswith("report.html") and "Side by side" in (tmp_path / "report/report.html").read_text()


def test_both_launchers_and_a_resumed_run_give_the_same_bits(tmp_path, monkeypatch):
    summaries = []
    for name, launcher in {"inline": "inline", "processes": "processes", "resumed": "inline"}.items():
        monkeypatch.setenv("FSSL_CACHE", str(tmp_path / f"cache-{name}"))
        if name == "resumed":
            run_toy(tmp_path / name, rounds=1, launcher="processes")
        summaries.append([run_toy(tmp_path / name, launcher=launcher)[key] for key in FIGURES])
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
    assert summaries[0] == summaries[1] == summaries[2] and None not in summaries[0]
    assert [reading.round for reading in read_readings(tmp_path / "resumed")] == [0, 1, 2]


def test_runs_share_their_start_and_a_folder_keeps_its_experiment(tmp_path):
    run_toy(tmp_path / "first")
    quiet = run_toy(tmp_path / "quiet", attack="none", defense="fedavg")
    assert quiet["tpr"] is None and quiet["fpr"] == 0
    assert len({RunFolder(tmp_path / name).model(0).read_bytes() for name in ("first", "quiet")}) == 1
    assert all("client-5" in record.selected for record in RunFolder(tmp_path / "first").records())
    assert "seed was 0 and is now 1" in run_toy(tmp_path / "first", seed=1, code=4)
    assert "Did you mean 'eminspector'" in run_toy(tmp_path / "typo", defense="eminspecter", code=2)


def test_a_resume_deletes_nothing_that_was_kept_and_notices_a_changed_file(tmp_path):
    trigger, out = tmp_path / "trigger.png", tmp_path / "run"
    Image.new("RGB", (3, 3), "red").save(trigger)
    run_toy(out, attack__trigger=trigger, rounds=1, record_uploads="true")
    run_toy(out, attack__trigger=shutil.copy(trigger, tmp_path / "moved.png"))
    assert RunFolder(out).recording(1).exists() and RunFolder(out).recording(2).exists()
    Image.new("RGB", (3, 3), "blue").save(trigger)
    assert "attack.trigger was" in run_toy(out, attack__trigger=trigger, code=4)


def test_a_crashing_defense_fails_the_experiment_and_admission_shows_its_hand(tmp_path, monkeypatch):
    monkeypatch.setattr(Krum, "aggregate", lambda self, round: 1 / 0)
    assert "ZeroDivisionError" in run_toy(tmp_path / "crash", defense="krum", code=1)
    assert not RunFolder(tmp_path / "crash").records()
    scaled = toy_arguments(tmp_path / "scaled", launcher="inline", defense="fedavg", attack__scale=100)
    assert "admission shrank 2 malicious" in fssl("run", *scaled)


def test_rates_count_only_what_the_defense_judged():
    def record(number, rejected, refused=()):
        judged = [
            VerdictRecord(client=client, accepted=client not in rejected, weight=0, score=0, reason="", samples=1)
            for client in "abm"
            if client not in refused
        ]
        return RoundRecord.model_construct(round=number, selected=list("abm"), missing=[], refusals=[], verdicts=judged)

    records = [record(1, "m"), record(2, "am"), record(3, ""), record(4, "", refused="m")]
    scores = score_defense(records, ["m"], AttackSettings(start=2))
    assert (scores["tpr"], scores["fpr"]) == (1 / 2, 2 / 9) and scores["uploads"]["malicious"].refused == 1


@pytest.mark.parametrize("accident", ["ctrl-c", "killed", "a client crashes"])
def test_no_process_is_left_behind(tmp_path, accident):
    arguments = toy_arguments(tmp_path, rounds=10**6, defense="fedavg", pretraining__rounds=0)
    with subprocess.Popen([BIN / "fssl", "run", *arguments], stderr=subprocess.PIPE, start_new_session=True) as lab:
        try:
            wait_until(RunFolder(tmp_path).records)
            family = psutil.Process(lab.pid).children(recursive=True)
            assert len(family) >= 6
            if accident == "ctrl-c":
                os.killpg(lab.pid, signal.SIGINT)
            else:
                os.kill(lab.pid if accident == "killed" else family[-1].pid, signal.SIGKILL)
            errors = lab.communicate(timeout=60)[1].decode()
        finally:
            lab.kill()
    wait_until(lambda: all(map(has_ended, family)))
    assert lab.returncode and "Traceback" not in errors


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_class_may_be_called_none(tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(300, 16, 16, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x=pictures, y=np.resize(["none", "some"], 300))
    run_toy(tmp_path / "run", data=tmp_path / "data.npz", attack__target="none", rounds=1, launcher="processes")
    assert json.loads((tmp_path / "run/experiment.json").read_text())["target"] == "none"
    flags = ["--data", tmp_path / "data.npz", "--target", "none", "--classifier", "knn", "--json"]
    assert json.loads(fssl("evaluate", tmp_path / "run/model.safetensors", *flags))["knn"]["asr"] is not None


def test_damage_in_the_experiments_own_files_has_a_way_out(tmp_path):
    first = run_toy(tmp_path, rounds=1)
    (tmp_path / "monitor.jsonl").write_text("{\n")
    (tmp_path / "experiment.json").write_text("{}")
    assert "experiment.json is damaged" in run_toy(tmp_path, rounds=1, code=4)
    (tmp_path / "experiment.json").unlink()
    assert run_toy(tmp_path, rounds=1) == first


def test_an_edited_encoder_is_pre_trained_anew_and_does_not_resume(tmp_path):
    def run(name, activation, code=0):
        layers = f"nn.Conv2d(3, 8, 5, 4), nn.{activation}(), nn.Flatten()"
        (tmp_path / "mine.py").write_text(f"from torch import nn\ndef mine():\n    return nn.Sequential({layers})\n")
        return run_toy(tmp_path / name, code, rounds=1, model__encoder=f"{tmp_path / 'mine.py'}:mine")

    run("first", "Tanh")
    assert "code.encoder was" in run("first", "ELU", code=4)
    run("second", "ELU")
    assert len({RunFolder(tmp_path / name).model(0).read_bytes() for name in ("first", "second")}) == 2


def test_a_head_in_two_parts_trains_and_an_attack_that_returns_its_work_is_told_so(tmp_path):
    class TwoParts(api.Task):
        def make_head(self, features):
            return nn.ModuleDict({"projector": nn.Linear(features, 4), "predictor": nn.Linear(4, 4)})

        def loss(self, network, batch, generator):
            return network.head.predictor(network.head.projector(network(batch.images))).square().mean()

    class Returning(api.Attack):
        def plant(self, network, job):
            return copy.deepcopy(network)

    assert (
        api.run("quick", tmp_path / "task", task=TwoParts, defense="fedavg", attack="none").uploads["honest"].judged
        == 10
    )
    with pytest.raises(api.FsslError, match="in place"):
        api.run("quick", tmp_path / "attack", attack=Returning, defense="fedavg")
