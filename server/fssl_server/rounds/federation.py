"""One run: the coordinator, admission, the defense and the run folder, joined up.

The gRPC service and the lab's inline launcher both drive this, and nothing else.
"""

import logging
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch

from fssl_common.data.sources import open_data
from fssl_common.errors import FsslError
from fssl_common.models.evaluation import share
from fssl_common.models.files import describe_model
from fssl_common.models.weights import Weights, read_weights, serialize
from fssl_common.runtime import allocator, devices
from fssl_common.runtime.files import write_atomically, write_json
from fssl_common.runtime.tables import percent
from fssl_common.tasks import settled, task_of
from fssl_common.wire.chunks import sha256
from fssl_server.admission.checks import Admission
from fssl_server.defenses.aggregator import DEFENSE_FAILED, Aggregator
from fssl_server.defenses.base import make_defense
from fssl_server.rounds.coordinator import Admitted, Coordinator, OpenRound, min_round_size
from fssl_server.rounds.members import Clock, Members
from fssl_server.rounds.own_images import inspection_examples, known_classes
from fssl_server.settings import ServerSettings
from fssl_server.storage.records import Ledger, RoundRecord, verdict_table
from fssl_server.storage.run_folder import PRIVATE_FILE, PRIVATE_FOLDER, RunFolder
from fssl_server.storage.startup import models_to_keep, now, start_or_resume

log = logging.getLogger(__name__)

WARN_AFTER_ROUNDS = 5
MONITOR_BANK, MONITOR_TEST, MONITOR_NEIGHBOURS = 5000, 2000, 50


@dataclass(frozen=True)
class GlobalModel:
    file: bytes
    sha256: str
    weights: Weights


@contextmanager
def open_federation(
    settings: ServerSettings, clock: Clock = time.monotonic, change_settings: bool = False
) -> Iterator["Federation"]:
    """Starts the run in `settings.run_dir`, or resumes it, and holds the folder meanwhile."""
    settings = settings.model_copy(update={"task": settled(settings.task, lambda: known_classes(settings))})
    defense = make_defense(settings.defense)
    defense.check_task(task_of(settings.plan))
    min_round_size(settings, defense.min_uploads())
    folder = RunFolder(settings.run_dir)
    with folder.locked():
        yield Federation(settings, folder, clock, change_settings)


class Federation:
    def __init__(self, settings: ServerSettings, folder: RunFolder, clock: Clock, change_settings: bool) -> None:
        self.settings, self.folder, self._clock = settings, folder, clock
        self.device = devices.pick_device(settings.device, settings.threads)
        self._task = task_of(settings.plan)
        self._defense = make_defense(settings.defense)
        self._monitored = None
        if settings.monitor_data:
            labelled = self._task.adopt(open_data(settings.monitor_data, settings.model.window))
            self._monitored = labelled.for_evaluation(settings.model.image_size, MONITOR_BANK, MONITOR_TEST)
        if settings.secret is not None and not folder.header.exists():
            write_atomically(folder.path / "secret", settings.secret.encode(), PRIVATE_FILE)
        secret = folder.private_text("secret") if settings.secret is None else settings.secret
        own = inspection_examples(settings.inspection, settings.plan, secret)
        self._aggregator = Aggregator(settings, self._defense, self._task, own.images, self.device, secret, own.labels)
        start_or_resume(folder, settings, own, secret, change_settings)

        self._keep_models = models_to_keep(folder, settings)
        file = folder.recover()
        self.model = GlobalModel(file, sha256(file), safetensors.torch.load(file))
        self.admission = Admission(self._aggregator.network, own.images, settings.bounds, file)
        saved = folder.read_json(folder.members) if folder.members.exists() else {}
        self.members = Members(clock, settings.absent_after, settings.limits.clients, settings.roster, saved)
        self.coordinator = Coordinator(settings, self._defense.min_uploads(), self.members, secret, clock)
        self.ledger = Ledger()
        records = folder.records()
        for record in records:
            self.coordinator.advance(record)
            self.ledger.add(record)
        if records and records[-1].defense == settings.defense.name and folder.state(len(records)).exists():
            self._defense.restore(read_weights(folder.state(len(records))))

    def save_members(self) -> None:
        if self.members.changed:
            self.members.changed = False
            write_json(self.folder.members, self.members.to_json(), PRIVATE_FILE)

    def spool_path(self) -> Path:
        return self.folder.incoming / uuid.uuid4().hex

    def check(self, client: str, path: Path, digest: str, samples: int) -> Admitted:
        """Slow: may run in a worker thread, but not beside another check or a commit. Raises a Refusal."""
        upload = self.admission.read(client, samples, path, self.model.weights)
        # The file is mapped again when it is needed, so that its pages are not the server's memory meanwhile.
        return Admitted(replace(upload, weights={}), digest, path)

    def commit(self, round: OpenRound) -> tuple[RoundRecord, GlobalModel]:
        """Slow: may run in a worker thread. Follow it with `advance`."""
        started = self._clock()
        uploads = (replace(each.upload, weights=read_weights(each.path)) for each in round.admitted.values())
        allocator.return_freed_memory()  # The transfers' buffers, ahead of the round's peak.
        aggregate = self._aggregator.aggregate(round.number, self.model.weights, uploads)
        if self.settings.stop_on_defense_error and (aggregate.model_kept or "").startswith(DEFENSE_FAILED):
            raise FsslError(f"Round {round.number} is not committed, as {aggregate.model_kept}.")
        for verdict in aggregate.verdicts:
            verdict.sha256 = round.admitted[verdict.client].sha256
        file = serialize(aggregate.weights, describe_model(self.settings.plan))
        model = GlobalModel(file, sha256(file), aggregate.weights)
        record = RoundRecord(
            round=round.number,
            time=now(),
            seconds=self._clock() - round.opened,
            aggregation_seconds=self._clock() - started,
            defense=self.settings.defense.name,
            model_sha256=model.sha256,
            model_kept=aggregate.model_kept,
            selected=sorted([*round.selected, *round.replaced]),
            missing=round.missing(),
            refusals=[round.refusals[client] for client in sorted(round.refusals)],
            verdicts=aggregate.verdicts,
            accuracy=self._accuracy(model.weights),
        )
        if self.settings.record_uploads:
            self._record_uploads(round)
        for client, picture in aggregate.evidence.items():
            self.folder.save_evidence(round.number, client, picture)
        state = self._defense.state()
        self.folder.commit(record, file, serialize(state) if state else None)
        if self._keep_models:
            self.folder.prune(round.number - self._keep_models)
        for path in round.files:
            path.unlink(missing_ok=True)
        _log_round(record)
        return record, model

    def advance(self, record: RoundRecord, model: GlobalModel) -> None:
        self.model = model
        self.coordinator.advance(record)
        self.ledger.add(record)
        for client in record.selected:
            history = self.ledger.clients[client]
            if history.left_out_in_a_row and history.left_out_in_a_row % WARN_AFTER_ROUNDS == 0:
                log.warning(
                    "%s was left out of its last %d rounds (%s). It is hostile, or honest and unlike the "
                    "others; either way the model learns nothing from it.",
                    client,
                    history.left_out_in_a_row,
                    history.last_reason,
                )

    def _accuracy(self, weights: Weights) -> float | None:
        if self._monitored is None:
            return None
        (bank, test), network = self._monitored, self._aggregator.network
        network.load_state_dict(weights)
        return share(self._task.classifier(network, bank, MONITOR_NEIGHBOURS)(test.images) == test.labels)

    def _record_uploads(self, round: OpenRound) -> None:
        recording = self.folder.recording(round.number)
        recording.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        (recording / "uploads").mkdir(parents=True)
        write_atomically(recording / "global.safetensors", self.model.file)
        for client, admitted in round.admitted.items():
            shutil.move(admitted.path, recording / "uploads" / f"{client}.safetensors")


def _log_round(record: RoundRecord) -> None:
    accepted = sum(verdict.accepted for verdict in record.verdicts)
    accuracy = "" if record.accuracy is None else f" Accuracy {percent(record.accuracy)}."
    log.info(
        "Round %d is committed: %s accepted %d of %d uploads.%s",
        record.round,
        record.defense,
        accepted,
        len(record.verdicts),
        accuracy,
        extra={
            "table": verdict_table(record.verdicts, record.refusals, record.missing),
            "fields": {"record": record.model_dump()},
        },
    )
    if record.model_kept:
        log.warning("The model stays as it was: %s.", record.model_kept)
