"""experiment.json: what an experiment's folder was made from."""

from pathlib import Path
from typing import Any

from fssl_common.errors import RunFolderError
from fssl_common.runtime import devices
from fssl_common.settings.base import validate
from fssl_common.settings.layers import differences
from fssl_lab.experiment.inputs import identity, with_absolute_paths
from fssl_lab.experiment.settings import Experiment
from fssl_lab.experiment.setup import Setup
from fssl_server.storage.run_folder import RunFolder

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


def describe(setup: Setup) -> dict[str, Any]:
    return {
        "settings": with_absolute_paths(setup.experiment).model_dump(mode="json"),
        "attackers": setup.attackers,
        "target": setup.downstream.classes[setup.target],
        "goals": [goal.name for goal in setup.goals.starts],
        "fingerprints": setup.fingerprints,
        "hardware": devices.hardware(setup.device),
    }


def check_same_experiment(setup: Setup, folder: RunFolder) -> None:
    out = folder.path
    if not (out / EXPERIMENT_FILE).exists():
        ours = (folder.header, folder.log, folder.newest_model, out / SUMMARY_FILE, out / "parties")
        if in_the_way := [path for path in ours if path.exists()]:
            raise RunFolderError(f"{in_the_way[0]} is in the way, and from no experiment. Give another --out.")
    elif folder.header.exists():
        saved = identity(saved_experiment(out), folder.read_json(out / EXPERIMENT_FILE)["fingerprints"])
        changes = differences(saved, identity(setup.experiment, setup.fingerprints))
        if len(folder.records()) > setup.experiment.rounds:
            changes.append(f"it already has {len(folder.records())} rounds")
        if changes:
            raise RunFolderError("\n  ".join([f"{out} holds another experiment. Give another --out.", *changes]))
