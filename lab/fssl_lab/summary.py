"""summary.json: an experiment's outcome."""

import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

from fssl_common.files import write_json
from fssl_lab.closeup import read_closeup, take_closeup
from fssl_lab.description import EXPERIMENT_FILE, SUMMARY_FILE
from fssl_lab.monitor import Monitor, Reading
from fssl_lab.scoring import score_defense
from fssl_lab.stage import Stage
from fssl_server.store import RunFolder

Summary = dict[str, Any]


def summarize(stage: Stage, folder: RunFolder, monitor: Monitor) -> Summary:
    monitor.catch_up()
    records, attack = folder.records(), stage.experiment.attack
    last = monitor.readings[len(records)]
    before = monitor.readings.get(min(attack.start - 1, len(records)))
    if folder.recording(len(records)).exists():
        take_closeup(stage, folder, len(records))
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
    closeup = read_closeup(run_dir)
    uploads = []
    if closeup and stage.experiment.attack.is_active(closeup[0].round):
        uploads = [scores for client, scores in closeup[0].uploads.items() if client in stage.attackers]
    gaps = [gap for scores in uploads if (gap := scores.gap_change(clean)) is not None]
    return {
        "own_asr": fmean(scores.asr or 0 for scores in uploads) if uploads else None,
        "own_gap_change": fmean(gaps) if gaps else None,
    }
