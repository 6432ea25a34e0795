"""One experiment from start to summary: pre-training, then the rounds with the attack and the defense."""

import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

from fssl_common import devices
from fssl_common.errors import RunFolderError
from fssl_common.files import write_json
from fssl_common.settings import differences, validate
from fssl_common.tables import percent
from fssl_lab.beds import attack_bed, attack_server
from fssl_lab.display import Display
from fssl_lab.evidence import gather_evidence, read_evidence
from fssl_lab.experiment import Experiment
from fssl_lab.launchers import launch
from fssl_lab.monitor import Monitor, Reading, measure
from fssl_lab.pretraining import pretrained
from fssl_lab.scoring import score_defense
from fssl_lab.stage import Stage
from fssl_server.coordinator import min_round_size
from fssl_server.defenses.base import make_defense
from fssl_server.store import RunFolder, exclusive

EXPERIMENT_FILE = "experiment.json"
SUMMARY_FILE = "summary.json"

Summary = dict[str, Any]


def run_experiment(
    experiment: Experiment, out: Path, display: Display, pretraining: RunFolder | None = None
) -> Summary:
    """Resumes an interrupted run in `out`. `pretraining` is a finished one to use in place of the cache's."""
    stage, folder = Stage(experiment), RunFolder(out)
    _check_same_experiment(stage, folder)
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    with exclusive(out / "lab.lock", f"Another experiment is running in {out}."):
        start = folder.model(0) if folder.header.exists() else prepare(stage, out, display, pretraining)
        write_json(out / EXPERIMENT_FILE, folder.read_json(out / EXPERIMENT_FILE) | _description(stage))
        monitor = Monitor(stage, folder)
        if len(folder.records()) < experiment.rounds:
            (out / SUMMARY_FILE).unlink(missing_ok=True)
            _run_rounds(stage, folder, start, monitor, display)
        return summarize(stage, folder, monitor)


def prepare(stage: Stage, out: Path, display: Display, cached: RunFolder | None = None) -> Path:
    """Pre-trains, notes in `out` what the experiment is, and returns the model that its rounds start from."""
    min_round_size(attack_server(stage, out, out), make_defense(stage.experiment.defense).min_uploads())
    cached = cached or pretrained(stage, display)
    pretraining = {
        "accuracy_untrained": measure(stage, cached.model(0)).accuracy,
        "pretraining_seconds": sum(record.seconds for record in cached.records()),
    }
    write_json(out / EXPERIMENT_FILE, _description(stage) | {"pretraining": pretraining})
    return cached.model(stage.experiment.pretraining.rounds)


def saved_experiment(run_dir: Path) -> Experiment:
    if not (run_dir / EXPERIMENT_FILE).exists():
        raise RunFolderError(f"{run_dir} holds no experiment: it has no {EXPERIMENT_FILE}.")
    return validate(Experiment, RunFolder(run_dir).read_json(run_dir / EXPERIMENT_FILE)["settings"])


def score_run(experiment: Experiment, run_dir: Path) -> Summary:
    """For rounds that ran elsewhere."""
    stage, folder = Stage(experiment), RunFolder(run_dir)
    if not folder.records():
        raise RunFolderError(f"{run_dir} has no round to score yet.")
    _check_same_experiment(stage, folder)
    return summarize(stage, folder, Monitor(stage, folder))


def summarize(stage: Stage, folder: RunFolder, monitor: Monitor) -> Summary:
    monitor.catch_up()
    records, attack = folder.records(), stage.experiment.attack
    last = monitor.readings[len(records)]
    before = monitor.readings.get(min(attack.start - 1, len(records)))
    if folder.recording(len(records)).exists():
        gather_evidence(stage, folder, len(records))
        if not stage.experiment.record_uploads:
            shutil.rmtree(folder.recording(len(records)).parent)
    summary = {
        "accuracy": last.accuracy,
        "asr": last.asr,
        "asr_floor": before and before.asr,
        "asr_nontarget": last.asr_nontarget,
        **score_defense(records, stage.attackers, attack),
        "accuracy_before": before and before.accuracy,
        **_attackers_own_models(stage, folder.path, monitor.readings[0]),
        **folder.read_json(folder.path / EXPERIMENT_FILE)["pretraining"],
        "rounds": len(records),
        "seconds": sum(record.seconds for record in records),
        "aggregation_seconds": sum(record.aggregation_seconds for record in records),
    }
    write_json(folder.path / SUMMARY_FILE, summary)
    return summary


def _attackers_own_models(stage: Stage, run_dir: Path, clean: Reading) -> Summary:
    """Means over their uploads of the last round."""
    evidence = read_evidence(run_dir)
    uploads = [scores for c, scores in evidence[0].uploads.items() if c in stage.attackers] if evidence else []
    gaps = [gap for scores in uploads if (gap := scores.gap_change(clean)) is not None]
    return {
        "own_asr": fmean(scores.asr or 0 for scores in uploads) if uploads else None,
        "own_gap_change": fmean(gaps) if gaps else None,
    }


def _description(stage: Stage) -> dict[str, Any]:
    return {
        "settings": stage.experiment.model_dump(mode="json"),
        "attackers": stage.attackers,
        "target": stage.downstream.classes[stage.target],
        "data_fingerprint": stage.data.fingerprint(),
        "hardware": devices.hardware(stage.device),
    }


def _check_same_experiment(stage: Stage, folder: RunFolder) -> None:
    out = folder.path
    if not (out / EXPERIMENT_FILE).exists():
        ours = (folder.header, folder.log, folder.newest_model, out / SUMMARY_FILE, out / "parties")
        if in_the_way := [path for path in ours if path.exists()]:
            raise RunFolderError(f"{in_the_way[0]} is in the way, and from no experiment. Give another --out.")
    elif folder.header.exists():
        changes = differences(saved_experiment(out).defining(), stage.experiment.defining())
        if folder.read_json(out / EXPERIMENT_FILE)["data_fingerprint"] != stage.data.fingerprint():
            changes.append(f"the files of {stage.data.name} have changed")
        if len(folder.records()) > stage.experiment.rounds:
            changes.append(f"it already has {len(folder.records())} rounds")
        if changes:
            raise RunFolderError("\n  ".join([f"{out} holds another experiment. Give another --out.", *changes]))


def _run_rounds(stage: Stage, folder: RunFolder, start: Path, monitor: Monitor, display: Display) -> None:
    experiment = stage.experiment
    attack = f"{len(stage.attackers)} x {experiment.attack.name}" if stage.attackers else "no attack"
    bed = attack_bed(stage, folder.path, folder.path / "parties", start)
    title = f"{experiment.defense.name} against {attack}"
    display.say(f"{title}, for {experiment.rounds} rounds:")
    with display.bar(title, experiment.rounds, silent_in_logs=True) as advance:

        def on_progress() -> None:
            for reading in monitor.catch_up():
                display.say(_round_line(reading, folder, stage))
                advance(reading.round)

        launch(bed, experiment, folder.path / "logs", on_progress)
    # What the attackers remember stays, so that more rounds can follow. The copies of the images go.
    for party in bed.folder.iterdir():
        if (party / "state").exists():
            (party / "images.npz").unlink()
        else:
            shutil.rmtree(party)


def _round_line(reading: Reading, folder: RunFolder, stage: Stage) -> str:
    line = f"  round {reading.round}: accuracy {percent(reading.accuracy)}, attack success {percent(reading.asr)}"
    if not reading.round:
        return line
    record = folder.records()[reading.round - 1]
    uploads = score_defense([record], stage.attackers, stage.experiment.attack)["uploads"]
    return line + "; rejected " + ", ".join(f"{n['rejected']} of {n['judged']} {role}" for role, n in uploads.items())
