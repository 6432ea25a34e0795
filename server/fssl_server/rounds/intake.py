"""One upload's way from a spool file, through the checks, to the coordinator. Both launchers take it."""

import logging
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fssl_common.errors import RoundError
from fssl_common.models.weights import Weights
from fssl_server.admission.checks import Admission
from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.rounds.coordinator import Admitted, Coordinator

log = logging.getLogger(__name__)

MAX_FAILURES = 5


@dataclass(frozen=True)
class Claim:
    """What a client says ahead of its upload's bytes."""

    client: str
    round: int
    size: int
    sha256: str
    samples: int
    loss: float | None = None


class Intake:
    def __init__(self, checks: Admission, coordinator: Coordinator, folder: Path, base: Callable[[], Weights]) -> None:
        self._checks, self._coordinator, self._folder, self._base = checks, coordinator, folder, base
        self._failures: Counter[str] = Counter()
        self._failure: str | None = None

    def check_working(self) -> None:
        """Raises a RoundError once the server's own trouble has kept some upload out again and again."""
        if self._failure:
            raise RoundError(f"Round {self._coordinator.committed + 1} is still open, as {self._failure}.")

    @contextmanager
    def spool(self, claim: Claim) -> Iterator[Path]:
        """Where to write the upload. However the block fails, the file goes, and a Refusal is raised."""
        path = self._folder / uuid.uuid4().hex
        try:
            self._coordinator.expect(claim.client, claim.round)
            self._checks.check_claims(claim.size, claim.samples)
            yield path
            del self._failures[claim.client]
            return
        except Refusal as error:
            # A fresh one, since the old one's traceback holds the mapped file.
            refusal = Refusal(error.cause, error.reason)
            self._coordinator.refuse(claim.client, claim.round, refusal)
        except Exception as error:
            trouble = f"this server cannot take the upload from {claim.client}: {error!r:.300}"
            log.error("Through no fault of the client's, %s.", trouble)
            self._failures[claim.client] += 1
            if self._failures[claim.client] >= MAX_FAILURES:
                self._failure = trouble
            refusal = Refusal(Cause.UNAVAILABLE, "the server has trouble of its own, and could not take the upload")
        path.unlink(missing_ok=True)
        raise refusal

    def check(self, claim: Claim, path: Path) -> Admitted:
        """Slow: may run in a worker thread, but not beside another check or the defense."""
        upload = self._checks.read(claim.client, claim.samples, path, self._base())
        # The file is mapped again when it is needed, so that its pages are not the server's memory meanwhile.
        return Admitted(replace(upload, weights={}), claim.sha256, path, claim.loss)
