"""experiment.json: what an experiment's folder was made from."""

from pathlib import Path
from typing import Any

from fssl_common import devices
from fssl_common.errors import RunFolderError
from fssl_common.settings import differences, validate
from fssl_lab.experiment import Experiment
from fssl_lab.inputs import identity, with_absolute_paths
from fssl_lab.stage import Stage
from fssl_server.store import RunFolder

EXPERIMENT_FILE = "experiment.json"
SUMMARY_FILE = "summary.json"


def saved_experiment(run_dir: Path) -> Experiment:
    if not (run_dir / EXPERIMENT_FILE).exists():
        raise RunFolderError(f"{run_dir} holds no experiment: it has no {EXPERIMENT_FILE}.")
    return validate(Experiment, RunFolder(run_dir).read_json(run_dir / EXPERIMENT_FILE)["settings"])


def keeping_what_was_kept(experiment: Experiment, run_dir: Path) -> Experiment:
    """A resume that leaves these settings out must not delete the models and uploads that the run was keeping."""
    if not (run_dir / EXPERIMENT_FILE).exists():
        return experiment
    saved, unsaid = saved_experiment(run_dir), {"keep_models", "record_uploads"} - experiment.model_fields_set
    return experiment.model_copy(update={key: getattr(saved, key) for key in unsaid})


def describe(stage: Stage) -> dict[str, Any]:
    return {
        "settings": with_absolute_paths(stage.experiment).model_dump(mode="json"),
        "attackers": stage.attackers,
        "target": stage.downstream.classes[stage.target],
        "goals": [goal.name for goal in stage.goals.starts],
        "fingerprints": stage.fingerprints,
        "hardware": devices.hardware(stage.device),
    }


def check_same_experiment(stage: Stage, folder: RunFolder) -> None:
    out = folder.path
    if not (out / EXPERIMENT_FILE).exists():
        ours = (folder.header, folder.log, folder.newest_model, out / SUMMARY_FILE, out / "parties")
        if in_the_way := [path for path in ours if path.exists()]:
            raise RunFolderError(f"{in_the_way[0]} is in the way, and from no experiment. Give another --out.")
    elif folder.header.exists():
        saved = identity(saved_experiment(out), folder.read_json(out / EXPERIMENT_FILE)["fingerprints"])
        changes = differences(saved, identity(stage.experiment, stage.fingerprints))
        if len(folder.records()) > stage.experiment.rounds:
            changes.append(f"it already has {len(folder.records())} rounds")
        if changes:
            raise RunFolderError("\n  ".join([f"{out} holds another experiment. Give another --out.", *changes]))
