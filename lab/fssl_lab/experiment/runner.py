"""One experiment from start to summary: pre-training, then the rounds with the attack and the defense."""

import shutil
from pathlib import Path

from fssl_common import registry
from fssl_common.errors import RunFolderError
from fssl_common.runtime.files import exclusive, write_json
from fssl_common.runtime.tables import percent
from fssl_lab.display import Display
from fssl_lab.experiment.description import (
    EXPERIMENT_FILE,
    SUMMARY_FILE,
    check_same_experiment,
    describe,
    keeping_what_was_kept,
    read_experiment_file,
)
from fssl_lab.experiment.parties import attack_parties
from fssl_lab.experiment.pretraining import pretrained
from fssl_lab.experiment.settings import Experiment
from fssl_lab.experiment.setup import Setup
from fssl_lab.launchers import launch
from fssl_lab.measure.figures import Summary, admission_note
from fssl_lab.measure.monitor import Monitor, Reading, measure
from fssl_lab.measure.scoring import score_defense
from fssl_lab.measure.summary import summarize
from fssl_server.storage.run_folder import RunFolder


def run_experiment(
    experiment: Experiment, out: Path, display: Display, pretraining: RunFolder | None = None
) -> Summary:
    """Resumes an interrupted run in `out`. `pretraining` is a finished one to use in place of the cache's."""
    setup, folder = Setup(keeping_what_was_kept(experiment, out)), RunFolder(out)
    check_same_experiment(setup, folder)
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    with exclusive(out / "lab.lock", f"Another experiment is running in {out}."):
        resumed = folder.header.exists() and (out / EXPERIMENT_FILE).exists()
        start = folder.model(0) if resumed else prepare(setup, out, display, pretraining)
        monitor, file = Monitor(setup, folder), read_experiment_file(out)
        unfinished = len(folder.records()) < experiment.rounds
        # A finished run stays the work of the algorithm that ran it.
        write_json(
            out / EXPERIMENT_FILE, file | describe(setup) | ({} if unfinished else {"resolved": file["resolved"]})
        )
        if unfinished:
            (out / SUMMARY_FILE).unlink(missing_ok=True)
            _run_rounds(setup, folder, start, monitor, display)
        folder.check_progress()
        return summarize(setup, folder, monitor)


def prepare(setup: Setup, out: Path, display: Display, cached: RunFolder | None = None) -> Path:
    """Pre-trains, notes in `out` what the experiment is, and returns the model that its rounds start from."""
    cached = cached or pretrained(setup, display)
    pretraining: dict[str, float | None] = {"pretraining_seconds": sum(record.seconds for record in cached.records())}
    if setup.experiment.pretraining.rounds:
        pretraining["accuracy_untrained"] = measure(setup, cached.model(0), cached.path).accuracy
    write_json(out / EXPERIMENT_FILE, describe(setup) | {"pretraining": pretraining})
    return cached.model(setup.experiment.pretraining.rounds)


def score_run(experiment: Experiment, run_dir: Path) -> Summary:
    """For rounds that ran elsewhere."""
    setup, folder = Setup(experiment), RunFolder(run_dir)
    if not folder.records():
        raise RunFolderError(f"{run_dir} has no round to score yet.")
    check_same_experiment(setup, folder)
    return summarize(setup, folder, Monitor(setup, folder))


def _run_rounds(setup: Setup, folder: RunFolder, start: Path, monitor: Monitor, display: Display) -> None:
    experiment = setup.experiment
    attack = f"{len(setup.attackers)} x {registry.bare(experiment.attack.name)}" if setup.attackers else "no attack"
    parties = attack_parties(setup, folder.path, folder.path / "parties", start)
    title = f"{registry.bare(experiment.defense.name)} against {attack}"
    display.say(f"{title}, for {experiment.rounds} rounds:")
    with display.bar(title, experiment.rounds, silent_in_logs=True) as advance:

        def on_progress() -> None:
            for reading in monitor.catch_up():
                display.say(_round_line(reading, folder, setup))
                advance(reading.round)

        launch(parties, setup, folder.path / "logs", on_progress)
    # What the clients remember stays, so that more rounds can follow. The copies of the images go.
    for party in parties.folder.iterdir():
        if (party / "state").exists():
            (party / "images.npz").unlink()
        else:
            shutil.rmtree(party)


def _round_line(reading: Reading, folder: RunFolder, setup: Setup) -> str:
    line = f"  round {reading.round}: accuracy {percent(reading.accuracy)}, attack success {percent(reading.asr)}"
    if not reading.round:
        return line
    record = folder.records()[reading.round - 1]
    uploads = score_defense([record], setup.attackers, setup.experiment.attack)["uploads"]
    rejected = ", ".join(f"{count.rejected} of {count.judged} {role}" for role, count in uploads.items())
    return "; ".join(filter(None, [line, f"rejected {rejected}", admission_note(uploads), record.remark]))
