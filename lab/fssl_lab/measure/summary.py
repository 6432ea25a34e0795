"""summary.json: an experiment's outcome."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from fssl_common.errors import RunFolderError
from fssl_common.runtime.files import write_json
from fssl_lab.experiment.description import SUMMARY_FILE, read_experiment_file
from fssl_lab.experiment.goals import Goals
from fssl_lab.experiment.setup import Setup
from fssl_lab.measure.figures import Summary
from fssl_lab.measure.last_round import measure_last_round, read_last_round
from fssl_lab.measure.monitor import Monitor, Reading
from fssl_lab.measure.scoring import score_defense
from fssl_server.storage.run_folder import RunFolder

LEARNT = 0.8


def summarize(setup: Setup, folder: RunFolder, monitor: Monitor) -> Summary:
    records, attack = folder.records(), setup.experiment.attack
    monitor.catch_up(last=len(records))
    last = monitor.readings[len(records)]
    before = monitor.readings.get(min(attack.start - 1, len(records)))
    if folder.recording(len(records)).exists():
        measure_last_round(setup, folder, len(records))
        if not setup.experiment.record_uploads:
            shutil.rmtree(folder.recording(len(records)).parent)
    figures = {
        "accuracy": last.accuracy,
        "asr": last.asr,
        "asr_floor": before and before.asr,
        "asr_nontarget": last.asr_nontarget,
        "asr_mean": _mean(r.asr for number, r in monitor.readings.items() if attack.is_active(number)),
        **_episodes(setup.goals, monitor.readings),
        **score_defense(records, setup.attackers, attack),
        "accuracy_before": before and before.accuracy,
        **_attackers_own_models(setup, folder.path, monitor.readings[0]),
        "accuracy_untrained": monitor.readings[0].accuracy,
        **read_experiment_file(folder.path)["pretraining"],
        "rounds": len(records),
        "idle_rounds": sum(bool(record.model_kept) for record in records),
        "seconds": sum(record.seconds for record in records),
        "aggregation_seconds": sum(record.aggregation_seconds for record in records),
    }
    summary = Summary.model_validate(figures)
    write_json(folder.path / SUMMARY_FILE, summary.model_dump())
    return summary


def read_summary(run_dir: Path) -> Summary | None:
    path = run_dir / SUMMARY_FILE
    try:
        return Summary.model_validate_json(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise RunFolderError(f"{path} is damaged. `fssl score` on its folder writes it anew.") from error


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _episodes(goals: Goals, readings: dict[int, Reading]) -> dict[str, Any]:
    last = readings[max(readings)]
    starts = {goal.name: start for goal, start in goals.starts.items() if last.triggers and start <= last.round}
    new = [goal.name for goal in goals.later if goal.name in starts]
    before_switch = readings.get(starts[new[0]] - 1) if new else last

    def rounds_to_learn(name: str) -> int | None:
        learnt = [n for n, reading in readings.items() if n >= starts[name] and reading.triggers[name] >= LEARNT]
        return min(learnt) - starts[name] + 1 if learnt else None

    delays = {name: rounds_to_learn(name) for name in starts}
    return {
        "asr_first": before_switch and before_switch.asr,
        "asr_new": _mean(last.triggers[name] for name in new),
        "rounds_to_learn": None if None in map(delays.get, new) else _mean(map(delays.get, new)),
        "triggers": {
            name: {"start": start, "asr": last.triggers[name], "rounds_to_learn": delays[name]}
            for name, start in starts.items()
        },
    }


def _attackers_own_models(setup: Setup, run_dir: Path, clean: Reading) -> dict[str, Any]:
    """Means over their uploads of the last round."""
    last_round = read_last_round(run_dir)
    successes, gaps = [], []
    if last_round and setup.experiment.attack.is_active(number := last_round[0].round):
        for turn, client in enumerate(setup.attackers):
            if scores := last_round[0].uploads.get(client):
                successes.append(scores.triggers.get(setup.goals.of_attacker(turn, number).name, scores.asr))
                gaps.append(scores.gap_change(clean))
    return {"own_asr": _mean(successes), "own_gap_change": _mean(gaps)}
