"""The coordinator and the trainers in one process, with no network between them."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

from fssl_client.participant import Participant
from fssl_common.errors import FsslError
from fssl_common.runtime.limits import usable_cores
from fssl_common.wire.chunks import sha256
from fssl_lab.experiment.parties import Parties
from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.rounds.coordinator import Phase
from fssl_server.rounds.federation import Federation, open_federation
from fssl_server.rounds.intake import Claim


def run_inline(parties: Parties, workers: int | None, on_progress: Callable[[], None]) -> None:
    participants = {client.id: Participant(client, parties.server.plan) for client in parties.clients}
    stopping = threading.Event()

    def on_step(done: int, steps: int) -> None:
        if stopping.is_set():
            raise CancelledError

    # Clients in this process are never absent.
    with open_federation(parties.server.model_copy(update={"absent_after": math.inf})) as federation:
        for client, participant in participants.items():
            federation.members.join(client, token="in the same process")
            participant.enter(federation.id, federation.fixed.file if federation.fixed else None)
        # A GPU is fed best from one thread; on a CPU, trainers run side by side.
        fair = 1 if federation.device.type != "cpu" else usable_cores() // (parties.server.threads or 1)
        coordinator = federation.coordinator
        with ThreadPoolExecutor(workers or max(1, fair)) as pool:
            try:
                while coordinator.phase is not Phase.FINISHED:
                    coordinator.tick()
                    number, model = coordinator.committed + 1, federation.model.shared.file
                    trainings = {
                        client: pool.submit(participants[client].train, model, number, on_step)
                        for client in coordinator.awaited()
                    }
                    if not trainings:
                        raise FsslError(f"Round {number} cannot close: too many uploads were refused.")
                    for client in list(trainings):
                        _hand_in(federation, client, trainings.pop(client).result(), participants[client])
                    if closed := coordinator.tick():
                        conclusion = federation.conclude(closed)
                        federation.commit(closed, conclusion)
                        federation.advance(conclusion)
                        on_progress()
            finally:
                stopping.set()


def _hand_in(federation: Federation, client: str, upload: bytes, participant: Participant) -> None:
    coordinator, intake = federation.coordinator, federation.intake
    claim = Claim(client, coordinator.committed + 1, len(upload), sha256(upload), participant.samples, participant.loss)
    while True:  # As a client would, it tries again where the server had trouble.
        try:
            with intake.spool(claim) as path:
                path.write_bytes(upload)
                coordinator.admit(claim.round, intake.check(claim, path))
            return
        except Refusal as refusal:
            intake.check_working()
            if refusal.cause is not Cause.UNAVAILABLE:
                return
