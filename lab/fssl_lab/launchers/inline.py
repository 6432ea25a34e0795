"""The coordinator and the trainers in one process, with no network between them."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

from fssl_client.participant import Participant
from fssl_common.errors import FsslError
from fssl_common.runtime import devices
from fssl_common.wire.chunks import sha256
from fssl_lab.experiment.parties import Parties
from fssl_server.admission.refusals import Refusal
from fssl_server.rounds.coordinator import Phase
from fssl_server.rounds.federation import Federation, open_federation


def run_inline(bed: Parties, workers: int | None, on_progress: Callable[[], None]) -> None:
    participants = {client.id: Participant(client, bed.server.plan) for client in bed.clients}
    stopping = threading.Event()

    def on_step(done: int, steps: int) -> None:
        if stopping.is_set():
            raise CancelledError

    # Clients in this process are never absent.
    with open_federation(bed.server.model_copy(update={"absent_after": math.inf})) as federation:
        for client in participants:
            federation.members.join(client, token="in the same process")
        # A GPU is fed best from one thread; on a CPU, trainers run side by side.
        fair = 1 if federation.device.type == "cuda" else devices.usable_cores() // (bed.server.threads or 1)
        coordinator = federation.coordinator
        with ThreadPoolExecutor(workers or max(1, fair)) as pool:
            try:
                while coordinator.phase is not Phase.FINISHED:
                    coordinator.tick()
                    number, model = coordinator.committed + 1, federation.model.file
                    trainings = {
                        client: pool.submit(participants[client].train, model, number, on_step)
                        for client in coordinator.awaited()
                    }
                    if not trainings:
                        raise FsslError(f"Round {number} cannot close: too many uploads were refused.")
                    for client in list(trainings):
                        _hand_in(federation, client, trainings.pop(client).result(), participants[client].samples)
                    if closed := coordinator.tick():
                        federation.advance(*federation.commit(closed))
                        on_progress()
            finally:
                stopping.set()


def _hand_in(federation: Federation, client: str, upload: bytes, samples: int) -> None:
    number, path = federation.coordinator.committed + 1, federation.spool_path()
    try:
        federation.admission.check_claims(len(upload), samples)
        path.write_bytes(upload)
        federation.coordinator.admit(number, federation.check(client, path, sha256(upload), samples))
    except Refusal as refusal:
        path.unlink(missing_ok=True)
        federation.coordinator.refuse(client, number, refusal)
