"""The round's state machine: who is selected, who has answered, and when the round closes.

It touches no socket, file or tensor, and its clock is passed in. Call it from one thread.
"""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from fssl_common.errors import SettingsError
from fssl_common.runtime.seeds import derive_seed
from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.defenses.round import Upload
from fssl_server.rounds.members import Clock, Members
from fssl_server.settings import ServerSettings
from fssl_server.storage.records import RefusalRecord, RoundRecord

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
DEFAULT_MIN_CLIENTS = 3


class Phase(Enum):
    GATHERING = 0
    TRAINING = 1
    AGGREGATING = 2
    FINISHED = 3


@dataclass(frozen=True)
class Admitted:
    upload: Upload
    sha256: str
    path: Path
    claimed_loss: float | None = None


@dataclass
class OpenRound:
    number: int
    opened: float
    deadline: float
    selected: dict[str, float]
    """When each was selected."""
    away: set[str] = field(default_factory=set)
    """Those who have been absent since it opened. Only a round without a deadline waits for them."""
    replaced: set[str] = field(default_factory=set)
    replacements: int = 0
    admitted: dict[str, Admitted] = field(default_factory=dict)
    refused: dict[str, list[str]] = field(default_factory=dict)
    """For each client whose weights were refused, the sessions that sent them."""
    refusals: dict[str, RefusalRecord] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)

    def unanswered(self) -> list[str]:
        return [c for c in self.selected if c not in self.admitted and c not in self.refused]

    def missing(self) -> list[str]:
        return sorted(self.unanswered() + [client for client in self.replaced if client not in self.refused])


def min_round_size(settings: ServerSettings, min_uploads: int) -> int:
    """Also refuses settings under which no round could ever close."""
    most = {
        "clients_per_round": settings.clients_per_round,
        "the roster's length": len(settings.roster),
        "limits.clients": settings.limits.clients,
    }
    for name, count in {"min_clients": settings.min_clients, **most}.items():
        if count and count < min_uploads:
            raise SettingsError(f"{settings.defense.name} needs {min_uploads} uploads, but {name} is {count}.")
    if (settings.min_clients or 0) > min(len(settings.roster) or math.inf, settings.limits.clients):
        raise SettingsError("min_clients is more than the roster or limits.clients lets join.")
    wanted = settings.min_clients or settings.clients_per_round or max(DEFAULT_MIN_CLIENTS, min_uploads)
    return min(wanted, *filter(None, most.values()))


class Coordinator:
    def __init__(self, settings: ServerSettings, min_uploads: int, members: Members, secret: str, clock: Clock) -> None:
        self._settings, self._min_uploads, self._secret, self._clock = settings, min_uploads, secret, clock
        self._min_size = min_round_size(settings, min_uploads)
        self._min_joined = max(self._min_size, settings.min_clients or 0)
        self._last_uploads: dict[str, tuple[int, str]] = {}
        self.members = members
        self.committed = 0
        self.last_round = settings.rounds
        self.phase = Phase.GATHERING
        self.round: OpenRound | None = None

    def advance(self, record: RoundRecord) -> None:
        """After a commit, or for each earlier round on a resume."""
        self._last_uploads |= {v.client: (record.round, v.sha256) for v in record.verdicts}
        self.committed, self.round = record.round, None
        self.last_round += bool(record.model_kept and self._settings.max_idle_rounds)
        self.phase = Phase.FINISHED if record.round >= self.last_round else Phase.GATHERING

    def reopen(self) -> None:
        """For a closed round that holds an upload whose client has been barred since."""
        self.phase = Phase.TRAINING

    def tick(self) -> OpenRound | None:
        """Opens a round or replaces clients when it is time. Returns the round once, when it closes."""
        if self.phase is Phase.GATHERING and not self._why_not_open():
            self._open()
        if self.phase is not Phase.TRAINING or self.round is None:
            return None
        self._drop_barred(self.round)
        self._replace_absent(self.round)
        self.round.away = {client for client in self.round.away if not self.members.is_present(client)}
        over = self.round.away.issuperset(self.awaited()) or self._clock() >= self.round.deadline
        if not over or len(self.round.admitted) < self._needed(self.round):
            return None
        self.phase = Phase.AGGREGATING
        return self.round

    @property
    def assignment(self) -> tuple[Phase, int, int]:
        """Changes whenever a waiting client may have got a task."""
        return self.phase, self.committed, self.round.replacements if self.round else 0

    def awaited(self) -> list[str]:
        if self.phase is not Phase.TRAINING or self.round is None:
            return []
        return sorted(client for client in self.round.unanswered() if not self.members.is_gone(client))

    def waiting_for(self) -> str:
        if self.phase is Phase.GATHERING:
            return self._why_not_open()
        if self.phase is not Phase.TRAINING or self.round is None:
            return ""
        round, count = self.round, len(self.round.admitted)
        whom = _list(self.awaited(), lambda client: client if self.members.is_present(client) else f"{client} (silent)")
        state = f"uploads: {count} in, {self._needed(round)} needed"
        if count >= self._needed(round) and math.isfinite(round.deadline):
            state += f"; closes within {math.ceil((round.deadline - self._clock()) / 60)} min"
        return f"{whom or 'another client to join, or one that left or was refused to restart'} ({state})"

    def has_task(self, client: str) -> bool:
        round = self.round
        return round is not None and not self._why_not_awaited(client, round.number) and self._may_try(client, round)

    def is_repeat(self, client: str, number: int, sha256: str) -> bool:
        admitted = self.round.admitted.get(client) if self.round and self.round.number == number else None
        return admitted.sha256 == sha256 if admitted else self._last_uploads.get(client) == (number, sha256)

    def expect(self, client: str, number: int) -> OpenRound:
        if reason := self._why_not_awaited(client, number):
            raise Refusal(Cause.NOT_AWAITED, reason)
        assert self.round is not None
        return self.round

    def admit(self, number: int, admitted: Admitted) -> None:
        round = self.expect(admitted.upload.client, number)
        round.admitted[admitted.upload.client] = admitted
        round.files.append(admitted.path)

    def refuse(self, client: str, number: int, refusal: Refusal) -> None:
        """Records it. Bad weights are the client's answer for the round; a bad link or bad timing is not."""
        round = self.round
        if round is None or self.phase is not Phase.TRAINING:
            return
        if refusal.cause is Cause.MALFORMED and not self._why_not_awaited(client, number):
            round.refused.setdefault(client, []).append(self.members.session_of(client))
        earlier = round.refusals.get(client)
        count = earlier.count + 1 if earlier else 1
        if earlier or len(round.refusals) < self._settings.limits.clients:
            round.refusals[client] = RefusalRecord(client=client, reason=refusal.reason, count=count)
            if count <= MAX_ATTEMPTS:
                log.warning("Refused an upload from %s: %s.", client, refusal.reason)

    def _may_try(self, client: str, round: OpenRound) -> bool:
        """A refused client gets the task again only after a restart: it would send the same weights."""
        sessions = round.refused.get(client, [])
        return len(sessions) < MAX_ATTEMPTS and self.members.session_of(client) not in sessions

    def _why_not_awaited(self, client: str, number: int) -> str:
        round = self.round
        if self.phase is not Phase.TRAINING or round is None or round.number != number:
            return f"round {number} is not open"
        if client not in round.selected:
            return f"{client} is not selected for round {number}"
        if client in round.admitted:
            return f"{client} already has another upload in round {number}"
        if len(round.refused.get(client, [])) >= MAX_ATTEMPTS:
            return f"{client} was refused {MAX_ATTEMPTS} times in round {number}"
        return ""

    def _why_not_open(self) -> str:
        if expected := self.members.expected_back():
            return f"{_list(expected)} to reconnect"
        present = len(self.members.present())
        needed = self._quorum_of(self._min_size) if self.committed else self._min_joined
        return f"more clients ({present} present, {needed} needed)" if present < needed else ""

    def _open(self) -> None:
        settings, members = self._settings, self.members
        number = self.committed + 1
        drawn = self._drawn(number, settings.roster or members.present())[: settings.clients_per_round]
        # Absent members keep a round at its size, so that driving others away wins no majority.
        absent = self._drawn(number, set(members.known()) - set(drawn))
        selected = drawn + absent[: max(0, self._min_size - len(drawn))]
        now = self._clock()
        away = {client for client in selected if settings.deadline and not members.is_present(client)}
        self.round = OpenRound(number, now, now + self._patience, dict.fromkeys(selected, now), away)
        self.phase = Phase.TRAINING
        log.info("Round %d of %d is open for %s.", number, self.last_round, _list(sorted(selected)))

    def _drawn(self, number: int, clients: Iterable[str]) -> list[str]:
        """In an order that no client can foresee, and that arrival does not change."""
        pinned = self._settings.always_select
        allowed = [client for client in clients if client not in self.members.barred]
        return sorted(allowed, key=lambda c: (c not in pinned, derive_seed(self._secret, number, c, "draw")))

    @property
    def _patience(self) -> float:
        return self._settings.deadline or math.inf

    def _quorum_of(self, count: int, share: float | None = None) -> int:
        share = self._settings.quorum if share is None else share
        return max(self._min_uploads, min(count, math.floor(share * count + 1e-9) + 1))

    def _needed(self, round: OpenRound) -> int:
        """Refused clients leave the count, or bad weights could block a round. A majority must remain."""
        refused = sum(client in round.refused and client not in round.admitted for client in round.selected)
        majority = self._quorum_of(len(round.selected), min(self._settings.quorum, 0.5))
        return max(majority, self._quorum_of(len(round.selected) - refused))

    def _drop_barred(self, round: OpenRound) -> None:
        for client in self.members.barred & round.selected.keys():
            if round.admitted.pop(client, None) or client not in round.refused:
                round.refused.setdefault(client, [])
                self.refuse(client, round.number, Refusal(Cause.FORBIDDEN, "the operator barred it"))

    def _replace_absent(self, round: OpenRound) -> None:
        """Only while the round cannot reach its quorum with the clients who are at work on it."""
        now = self._clock()
        pending = [client for client in round.selected if client not in round.admitted]
        idle = [client for client in pending if not self._is_at_work(client, round, now)]
        shortfall = self._needed(round) - len(round.selected) + len(idle)
        if shortfall <= 0:
            return
        idle.sort(key=self.members.is_present)
        able = [c for c in self.members.present() if c not in round.selected and self._may_try(c, round)]
        # One that was replaced may come back, or its replacement could leave and block the round for good.
        spares = sorted(self._drawn(round.number, able), key=lambda client: client in round.replaced)
        for absent, spare in zip(idle[:shortfall], spares, strict=False):
            del round.selected[absent]
            round.replaced = round.replaced - {spare} | {absent}
            round.replacements += 1
            round.selected[spare], round.deadline = now, now + self._patience
            log.info("%s replaces %s in round %d.", spare, absent, round.number)

    def _is_at_work(self, client: str, round: OpenRound, now: float) -> bool:
        """A slow client gets a second deadline. A heartbeat alone must not hold a place for ever."""
        if not self._may_try(client, round):
            return False
        waited = now - round.selected[client]
        if self.members.is_present(client):
            return waited < 2 * self._patience
        # A roster promises the same selection each time, so there a pause costs nobody their place early.
        return bool(self._settings.roster) and waited < self._patience


def _list(clients: list[str], name: Callable[[str], str] = str) -> str:
    return ", ".join(map(name, clients[:12])) + (f" and {len(clients) - 12} more" if len(clients) > 12 else "")
