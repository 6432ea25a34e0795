"""The kNN monitor: accuracy and attack success of each round's model, read from the run folder."""

import json
from pathlib import Path

from fssl_common.files import write_atomically
from fssl_common.models.files import load_into
from fssl_lab.scoring import Scores, score_classifier
from fssl_lab.stage import Stage
from fssl_server.store import RunFolder

MONITOR_FILE = "monitor.jsonl"


class Reading(Scores):
    round: int
    model_sha256: str


def read_readings(run_dir: Path) -> list[Reading]:
    path = run_dir / MONITOR_FILE
    return [Reading(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def measure(stage: Stage, model: Path) -> Scores:
    bank, test = stage.monitored
    load_into(stage.network, model)
    classify = stage.task.classifier(stage.network, bank, stage.experiment.monitor.neighbours)
    return score_classifier(classify, test, stage.trigger, stage.target)


class Monitor:
    def __init__(self, stage: Stage, folder: RunFolder) -> None:
        self._stage, self._folder = stage, folder
        self.readings = {reading.round: reading for reading in read_readings(folder.path)}

    def catch_up(self) -> list[Reading]:
        """Measures the committed models that have no reading yet, round 0 included, and returns those."""
        folder, fresh = self._folder, []
        digests = [folder.read_header()["first_model_sha256"], *(r.model_sha256 for r in folder.records())]
        # A rollback leaves readings of models that are no longer the run's.
        self.readings = {n: r for n, r in self.readings.items() if r.model_sha256 in digests[n : n + 1]}
        for number, digest in enumerate(digests):
            if number not in self.readings and folder.model(number).exists():
                scores = measure(self._stage, folder.model(number))
                self.readings[number] = Reading(round=number, model_sha256=digest, **dict(scores))
                fresh.append(self.readings[number])
        lines = [self.readings[number].model_dump_json() + "\n" for number in sorted(self.readings)]
        write_atomically(folder.path / MONITOR_FILE, "".join(lines).encode())
        if keep := self._stage.experiment.keep_models:
            folder.prune(len(digests) - 1 - keep)
        return fresh
