"""experiment.json: what an experiment's folder was made from."""

import json
import logging
from pathlib import Path
from typing import Any

from fssl_common.errors import RunFolderError, SettingsError
from fssl_common.runtime import devices
from fssl_common.settings.base import validate
from fssl_common.settings.definition import recorded
from fssl_lab.experiment.inputs import contents, with_absolute_paths
from fssl_lab.experiment.settings import Experiment
from fssl_lab.experiment.setup import Setup
from fssl_server.storage import migration
from fssl_server.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

EXPERIMENT_FILE = "experiment.json"
MONITOR_FILE = "monitor.jsonl"
SUMMARY_FILE = "summary.json"


def read_experiment_file(run_dir: Path) -> dict[str, Any]:
    """In today's format, whichever release wrote it."""
    path = run_dir / EXPERIMENT_FILE
    if not path.exists():
        raise RunFolderError(f"{run_dir} holds no experiment: it has no {EXPERIMENT_FILE}.")
    try:
        saved = migration.experiment(json.loads(path.read_bytes()))
        validate(Experiment, saved["settings"])
        if missing := {"attackers", "target", "fingerprints", "resolved", "hardware", "pretraining"} - saved.keys():
            raise KeyError(min(missing))
    except (ValueError, LookupError, TypeError, AttributeError, SettingsError) as error:
        raise RunFolderError(
            f"{path} is damaged, or from a later release ({error}). "
            "Delete it and give the run's own `fssl run` command, which writes it anew."
        ) from error
    return saved


def saved_experiment(run_dir: Path) -> Experiment:
    return validate(Experiment, read_experiment_file(run_dir)["settings"])


def keeping_what_was_kept(experiment: Experiment, run_dir: Path) -> Experiment:
    """A resume that leaves these settings out must not delete the models and uploads that the run was keeping."""
    if not (run_dir / EXPERIMENT_FILE).exists():
        return experiment
    saved, unsaid = saved_experiment(run_dir), {"keep_models", "record_uploads"} - experiment.model_fields_set
    defense = experiment.defense.for_run_under(saved.defense.name)
    return experiment.model_copy(update={"defense": defense, **{key: getattr(saved, key) for key in unsaid}})


def describe(setup: Setup) -> dict[str, Any]:
    return {
        "format": migration.FORMAT_VERSION,
        "settings": with_absolute_paths(setup.experiment).model_dump(mode="json"),
        "attackers": setup.attackers,
        "target": setup.downstream.classes[setup.target],
        "goals": [goal.name for goal in setup.goals.starts],
        "fingerprints": setup.fingerprints,
        "resolved": setup.definition.resolved,
        "hardware": devices.hardware(setup.device),
    }


def check_same_experiment(setup: Setup, folder: RunFolder) -> None:
    out = folder.path
    if not (out / EXPERIMENT_FILE).exists():
        ours = (folder.header, folder.log, folder.newest_model, out / SUMMARY_FILE, out / "parties")
        if (in_the_way := [path for path in ours if path.exists()]) and not (out / MONITOR_FILE).exists():
            raise RunFolderError(f"{in_the_way[0]} is in the way, and from no experiment. Give another --out.")
    elif folder.header.exists():
        file, saved = read_experiment_file(out), saved_experiment(out)
        old = recorded(saved, contents(saved, file["fingerprints"]), file["resolved"])
        changes, unchosen = setup.definition.changes_since(old)
        # Figures that are partly from a plug-in as it was before an edit would mean nothing.
        changes += [change for change in unchosen if change.startswith("code.")]
        if len(folder.records()) > setup.experiment.rounds:
            changes.append(f"it already has {len(folder.records())} rounds")
        if changes:
            raise RunFolderError("\n  ".join([f"{out} holds another experiment. Give another --out.", *changes]))
        if unchosen:
            log.warning("The rounds in %s are not quite of today's algorithm: %s.", out, "; ".join(unchosen))
