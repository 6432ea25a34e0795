"""The monitor: accuracy and attack success of each round's model, read from the run folder."""

import contextlib
import shutil
from pathlib import Path
from statistics import fmean

from pydantic import Field
from torch.nn import functional

from fssl_common.data.images import Examples
from fssl_common.models.evaluation import share
from fssl_common.models.files import load_into
from fssl_common.models.network import Network
from fssl_common.runtime.files import write_atomically
from fssl_common.runtime.tensorboard import Curves
from fssl_lab.experiment.description import MONITOR_FILE
from fssl_lab.experiment.setup import Setup
from fssl_lab.measure.scoring import Scores, score_answers
from fssl_server.storage.run_folder import RunFolder

GAP_IMAGES = 50


class ModelScores(Scores):
    target_likeness: float | None = None
    """The mean cosine between images of the target class and of others: the paper's Eq. 13 over its terms."""
    triggers: dict[str, float] = Field(default_factory=dict)
    """Where the attackers have several goals: attack success for each. `asr` is the mean of those in force."""
    asr_new: float | None = None
    """The mean for the goals of later episodes, also before they start."""

    def gap_change(self, clean: "ModelScores") -> float | None:
        """Eq. 15: how much closer than in `clean` the other classes lie to the target."""
        if self.target_likeness is None or not clean.target_likeness:
            return None
        return self.target_likeness / clean.target_likeness - 1


class Reading(ModelScores):
    round: int
    model_sha256: str


def read_readings(run_dir: Path) -> list[Reading]:
    """Without those that are damaged, which the monitor takes again where their model is kept."""
    path, readings = run_dir / MONITOR_FILE, []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            readings.append(Reading.model_validate_json(line))
    return readings


def measure(setup: Setup, model: Path, run_dir: Path, round_number: int = 0) -> ModelScores:
    """Leaves the model in `setup.network`."""
    bank, test = setup.monitored
    load_into(setup.network, model)
    classify = setup.task.classifier(setup.network, bank, setup.experiment.monitor.neighbours)
    clean, scores = classify(test.images), {}
    for goal in setup.goals.starts:
        stamped = setup.trigger(goal, run_dir, round_number).stamp(test.images)
        scores[goal] = score_answers(test.labels, goal.target, clean, classify(stamped))
    rates, in_force = {goal: each.asr or 0.0 for goal, each in scores.items()}, setup.goals.in_force(round_number)
    nontarget = [rate for goal in in_force if (rate := scores[goal].asr_nontarget) is not None]
    return ModelScores(
        accuracy=share(clean == test.labels),
        asr=fmean(rates[goal] for goal in in_force),
        asr_nontarget=fmean(nontarget) if nontarget else None,
        asr_new=fmean(rates[goal] for goal in setup.goals.later) if setup.goals.later else None,
        target_likeness=target_likeness(setup.network, bank, setup.target),
        triggers={goal.name: rate for goal, rate in rates.items()} if len(rates) > 1 else {},
    )


def target_likeness(network: Network, bank: Examples, target: int) -> float | None:
    members = bank.labels == target
    groups = [
        bank.images[members.nonzero()[:GAP_IMAGES, 0]],
        bank.images[(~members).nonzero()[: 9 * GAP_IMAGES, 0]],
    ]
    if not all(map(len, groups)):
        return None
    ours, others = (functional.normalize(network.embed(images)).mean(0) for images in groups)
    return float(ours @ others)


class Monitor:
    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        self._stage, self._folder = setup, folder
        self.readings = {reading.round: reading for reading in read_readings(folder.path)}
        first_round = max(self.readings, default=-1) + 1
        self._curves = Curves(folder.curves / "monitor", first_round) if setup.experiment.tensorboard else None

    def catch_up(self, last: int | None = None) -> list[Reading]:
        """Measures the committed models that are due, round 0 included, and returns those."""
        folder, experiment, fresh = self._folder, self._stage.experiment, []
        always = (experiment.attack.start - 1, last or experiment.rounds)
        digests = [folder.read_header()["first_model_sha256"], *(r.model_sha256 for r in folder.records())]
        # A rollback leaves readings of models that are no longer the run's.
        self.readings = {n: r for n, r in self.readings.items() if r.model_sha256 in digests[n : n + 1]}
        for number, digest in enumerate(digests):
            due = number in always or number % (experiment.monitor.every or 1) == 0
            if due and number not in self.readings and folder.model(number).exists():
                scores = measure(self._stage, folder.model(number), folder.path, number)
                self.readings[number] = Reading(round=number, model_sha256=digest, **dict(scores))
                fresh.append(self.readings[number])
                if self._curves:
                    self._curves.add(number, {"accuracy": scores.accuracy, "attack success": scores.asr})
        lines = [self.readings[number].model_dump_json() + "\n" for number in sorted(self.readings)]
        write_atomically(folder.path / MONITOR_FILE, "".join(lines).encode())
        if keep := experiment.keep_models:
            folder.prune(keep, len(digests) - 1)
        if not experiment.record_uploads:
            for number in folder.recorded_rounds():
                if number < len(digests) - 1:
                    shutil.rmtree(folder.recording(number), ignore_errors=True)
        return fresh
