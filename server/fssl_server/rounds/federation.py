"""One run: the coordinator, admission, the defense and the run folder, joined up.

The gRPC service and the lab's inline launcher both drive this, and nothing else.
"""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Self

import safetensors.torch

from fssl_common import registry
from fssl_common.data.sources import open_data
from fssl_common.errors import RoundError
from fssl_common.models.evaluation import share
from fssl_common.models.files import describe_model
from fssl_common.models.updates import halved
from fssl_common.models.weights import Weights, read_weights, serialize
from fssl_common.runtime import allocator, devices
from fssl_common.runtime.files import PRIVATE_FILE, PRIVATE_FOLDER, write_atomically, write_json
from fssl_common.runtime.tensorboard import Curves, require_tensorboard
from fssl_common.tasks.base import encoder_rate_of, settled, task_of
from fssl_common.wire.chunks import sha256
from fssl_server.admission.checks import Admission
from fssl_server.defenses.aggregator import Aggregator
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.progress import Progress
from fssl_server.defenses.round import Upload
from fssl_server.rounds import announcements
from fssl_server.rounds.coordinator import Admitted, Coordinator, OpenRound, min_round_size
from fssl_server.rounds.intake import Intake
from fssl_server.rounds.members import Clock, Members
from fssl_server.rounds.own_images import inspection_examples, known_classes, make_inspector
from fssl_server.settings import ServerSettings
from fssl_server.storage.records import ClientHistory, RoundRecord
from fssl_server.storage.run_folder import RunFolder
from fssl_server.storage.startup import models_to_keep, now, secret_of, start_or_resume, with_defense_of_the_run

MONITOR_BANK, MONITOR_TEST, MONITOR_NEIGHBOURS = 5000, 2000, 50


@dataclass(frozen=True)
class Download:
    file: bytes
    sha256: str

    @classmethod
    def of(cls, file: bytes) -> Self:
        return cls(file, sha256(file))


@dataclass(frozen=True)
class GlobalModel:
    weights: Weights
    whole: Download
    shared: Download
    """What clients get each round. It is the whole, unless some tensors do not travel."""


@dataclass(frozen=True)
class Conclusion:
    """A round's result, before anything of it is written."""

    record: RoundRecord
    model: GlobalModel
    state: bytes
    evidence: dict[str, bytes]


class _Spooled:
    """Maps the files anew each time, so that their pages are the server's memory only while they are read."""

    def __init__(self, round: OpenRound) -> None:
        self._admitted = list(round.admitted.values())

    def __iter__(self) -> Iterator[Upload]:
        return (replace(each.upload, weights=safetensors.torch.load_file(each.path)) for each in self._admitted)


def _claimed_loss(accepted: Iterable[Admitted]) -> float | None:
    claims = [each.claimed_loss for each in accepted if each.claimed_loss is not None]
    return median_low(finite) if (finite := list(filter(math.isfinite, claims))) else None


@contextmanager
def open_federation(
    settings: ServerSettings, clock: Clock = time.monotonic, change_settings: bool = False
) -> Iterator["Federation"]:
    """Starts the run in `settings.run_dir`, or resumes it, and holds the folder meanwhile."""
    plan = settled(settings.plan, lambda: known_classes(settings))
    settings = settings.model_copy(update={"task": plan.task, "model": plan.model})
    folder = RunFolder(settings.run_dir)
    settings = with_defense_of_the_run(settings, folder)
    defense = make_defense(settings.defense)
    defense.check_task(task_of(plan))
    min_round_size(settings, defense.min_uploads())
    if settings.tensorboard:
        require_tensorboard()
    with folder.locked():
        yield Federation(settings, folder, clock, change_settings)


class Federation:
    def __init__(self, settings: ServerSettings, folder: RunFolder, clock: Clock, change_settings: bool) -> None:
        self.settings, self.folder, self._clock = settings, folder, clock
        self.defense_name = registry.bare(settings.defense.name)
        self.device = devices.pick_device(settings.device, settings.threads)
        self._task = task_of(settings.plan)
        self._monitored = None
        if settings.monitor_data:
            labelled = self._task.adopt(open_data(settings.monitor_data, settings.model.window))
            self._monitored = labelled.for_evaluation(settings.model.image_size, MONITOR_BANK, MONITOR_TEST)
        secret = secret_of(folder, settings)
        own = inspection_examples(settings.inspection, self._task, secret)
        inspector = make_inspector(self._task, own, self.device, secret)
        self._network = inspector.network
        self._aggregator = Aggregator(settings, make_defense(settings.defense), inspector)
        start_or_resume(folder, settings, inspector, change_settings)

        self._keep_models = models_to_keep(folder, settings)
        file = folder.recover()
        self.model = self._global_model(safetensors.torch.load(file), file)
        fixed = self._network.part(self.model.weights, "frozen", "local")
        self.fixed = Download.of(serialize(fixed)) if fixed else None
        """The tensors that a client gets once."""
        self.id = sha256(folder.token("run.id").encode())[:16]
        """By which a client tells what it keeps of this run from that of others."""
        self.members = Members(
            clock, settings.absent_after, settings.limits.clients, settings.roster, folder.read_members()
        )
        self.coordinator = Coordinator(settings, self._aggregator.min_uploads, self.members, secret, clock)
        shared, in_bfloat16 = self._network.part(self.model.weights, "shared"), settings.training.bfloat16_updates
        example = serialize(halved(shared, shared)) if in_bfloat16 else self.model.shared.file
        checks = Admission(inspector, settings.bounds, example, in_bfloat16)
        self.intake = Intake(checks, self.coordinator, folder.incoming, lambda: self.model.weights)
        self.histories: dict[str, ClientHistory] = defaultdict(ClientHistory)
        self.last_record: RoundRecord | None = None
        self._idle_in_a_row = 0
        for record in folder.records():
            self._count(record)
        self.forget_open_round()
        self._resumed_after = self.coordinator.committed
        self._curves = Curves(folder.curves / "server", self._resumed_after + 1) if settings.tensorboard else None
        self.first_accuracy: float | None = None
        if self._monitored and folder.model(0).exists():
            self.first_accuracy = self._accuracy(read_weights(folder.model(0)))

    def encoder_rate(self) -> float:
        """As clients will work it out. Not while a check or the defense runs."""
        self._network.load_state_dict(self.model.weights)
        return encoder_rate_of(self.settings.training, self._network)

    def save_members(self) -> None:
        if self.members.changed:
            write_json(self.folder.members, self.members.to_json(), PRIVATE_FILE)
            self.members.changed = False

    def conclude(self, round: OpenRound, progress: Progress | None = None) -> Conclusion:
        """Slow: may run in a worker thread. It writes nothing, so it can be abandoned."""
        started = self._clock()
        allocator.return_freed_memory()  # The transfers' buffers, ahead of the round's peak.
        aggregate = self._aggregator.aggregate(round.number, self.model.weights, _Spooled(round), progress)
        for verdict in aggregate.verdicts:
            verdict.sha256 = round.admitted[verdict.client].sha256
        allocator.return_freed_memory()  # The health check's activations, ahead of the model's two copies.
        model = self._global_model(aggregate.weights, serialize(aggregate.weights, describe_model(self.settings.plan)))
        state = serialize(self._aggregator.state())
        record = RoundRecord(
            round=round.number,
            time=now(),
            seconds=self._clock() - round.opened,
            aggregation_seconds=self._clock() - started,
            defense=self.defense_name,
            model_sha256=model.whole.sha256,
            model_kept=aggregate.model_kept,
            selected=sorted([*round.selected, *round.replaced]),
            missing=round.missing(),
            refusals=[round.refusals[client] for client in sorted(round.refusals)],
            verdicts=aggregate.verdicts,
            claimed_loss=_claimed_loss(round.admitted[v.client] for v in aggregate.verdicts if v.accepted),
            accuracy=self._accuracy(model.weights),
            first_accuracy=self.first_accuracy,
            health=aggregate.health,
            state_sha256=sha256(state),
        )
        return Conclusion(record, model, state, aggregate.evidence)

    def forget_open_round(self) -> None:
        """Leaves the defense with what it knew after the last committed round."""
        last = self.last_record
        state = self.folder.read_state(last) if last else {}
        self._aggregator.restore(state, same_rule=last is not None and last.defense == self.defense_name)

    def commit(self, round: OpenRound, conclusion: Conclusion) -> None:
        """May run in a worker thread. Follow it with `advance`."""
        if self.settings.record_uploads:
            self._record_uploads(round)
        for client, picture in conclusion.evidence.items():
            self.folder.save_evidence(round.number, client, picture)
        self.folder.commit(conclusion.record, conclusion.model.whole.file, conclusion.state)
        if self._curves:
            self._curves.add(round.number, conclusion.record.curves())
        if self._keep_models:
            self.folder.prune(self._keep_models, round.number)
        for path in round.files:
            path.unlink(missing_ok=True)

    def advance(self, conclusion: Conclusion) -> None:
        """Raises a RoundError where the run has stopped making progress."""
        self.model, record = conclusion.model, conclusion.record
        self._count(record)
        announcements.log_round(record, self.histories, self.folder)
        if record.round == self._resumed_after + 1:
            announcements.log_forecast(record, self.coordinator.last_round - record.round)
        self._idle_in_a_row = self._idle_in_a_row + 1 if record.model_kept else 0
        if self._idle_in_a_row == self.settings.max_idle_rounds:
            raise RoundError(
                f"The last {self._idle_in_a_row} rounds left the model as it was: {record.model_kept}. "
                "They do not count. The log above has the verdicts."
            )

    def _count(self, record: RoundRecord) -> None:
        self.last_record = record
        self.coordinator.advance(record)
        for client, fate in record.fates().items():
            self.histories[client].add(fate)

    def _global_model(self, weights: Weights, file: bytes) -> GlobalModel:
        whole, shared = Download.of(file), self._network.part(weights, "shared")
        return GlobalModel(weights, whole, whole if len(shared) == len(weights) else Download.of(serialize(shared)))

    def _accuracy(self, weights: Weights) -> float | None:
        if self._monitored is None:
            return None
        bank, test = self._monitored
        self._network.load_state_dict(weights)
        return share(self._task.classifier(self._network, bank, MONITOR_NEIGHBOURS)(test.images) == test.labels)

    def _record_uploads(self, round: OpenRound) -> None:
        """Each as a whole model."""
        recording = self.folder.recording(round.number)
        recording.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        (recording / "uploads").mkdir(parents=True)
        write_atomically(recording / "global.safetensors", self.model.whole.file)
        for client, admitted in round.admitted.items():
            path = recording / "uploads" / f"{client}.safetensors"
            if self.model.shared is self.model.whole:
                shutil.move(admitted.path, path)
            else:
                write_atomically(path, serialize(self._network.whole(self.model.weights, read_weights(admitted.path))))
