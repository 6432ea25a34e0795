"""Who has joined, and who is still there."""

import hashlib
import hmac
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fssl_common.wire.ids import ID_RULE, is_client_id
from fssl_server.admission.refusals import Cause, Refusal

log = logging.getLogger(__name__)

LOG_LINES_A_MINUTE = 6

Clock = Callable[[], float]


@dataclass
class Member:
    seat: int
    token_sha256: str
    last_seen: float
    left: bool = False
    expected_back: bool = False
    """It was here before the server restarted, and has not called since."""


class Members:
    def __init__(
        self, clock: Clock, absent_after: float, limit: int, roster: Iterable[str], saved: Mapping[str, Any]
    ) -> None:
        self._clock, self._absent_after, self._limit = clock, absent_after, limit
        self._roster = frozenset(roster)
        # A restart gives everyone time to return, or the quickest to reconnect would get a round to themselves.
        self._members = {
            client: Member(**entry, last_seen=clock(), expected_back=True) for client, entry in saved.items()
        }
        self.barred: frozenset[str] = frozenset()
        self.changed = False
        self._minute, self._announced = 0.0, Counter[str]()

    def join(self, client: str, token: str) -> Member:
        self._check_caller(client, token)
        member = self._members.get(client)
        if member and not member.left and self._holds(member, token):
            return self.hear_from(client, token)
        if self.is_present(client):
            raise Refusal(Cause.ID_TAKEN, f"the id {client} is in use by a live client")
        seat = member.seat if member else self._new_seat()
        self._members[client] = Member(seat, _digest(token), self._clock())
        self.changed = True
        self._announce(client, "joined")
        return self._members[client]

    def hear_from(self, client: str, token: str) -> Member:
        """Authenticates a call, and counts it as a sign of life."""
        self._check_caller(client, token)
        member = self._members.get(client)
        if member is None or member.left or not self._holds(member, token):
            raise Refusal(Cause.NOT_JOINED, "no client has joined with this id and token")
        member.last_seen, member.expected_back = self._clock(), False
        return member

    def leave(self, client: str, token: str) -> None:
        self.hear_from(client, token).left = True
        self.changed = True
        self._announce(client, "left")

    def session_of(self, client: str) -> str:
        member = self._members.get(client)
        return member.token_sha256 if member else ""

    def is_gone(self, client: str) -> bool:
        """Not merely silent: it said that it left, or it is barred."""
        return client in self.barred or (client in self._members and self._members[client].left)

    def is_present(self, client: str) -> bool:
        return self.silence_of(client) < self._absent_after

    def silence_of(self, client: str) -> float:
        """In seconds."""
        return (
            math.inf
            if self.is_gone(client) or client not in self._members
            else self._clock() - self._members[client].last_seen
        )

    def known(self) -> list[str]:
        return list(self._members)

    def present(self) -> list[str]:
        return [client for client in self._members if self.is_present(client)]

    def expected_back(self) -> list[str]:
        return [client for client in self.present() if self._members[client].expected_back]

    def to_json(self) -> dict[str, Any]:
        members = self._members.items()
        return {c: {"seat": m.seat, "token_sha256": m.token_sha256, "left": m.left} for c, m in members}

    def _announce(self, client: str, deed: str) -> None:
        """A client that comes and goes without end must not fill the log."""
        minute = self._clock() // 60
        if minute != self._minute:
            self._minute, self._announced = minute, Counter()
        self._announced[client] += 1
        if self._announced[client] <= LOG_LINES_A_MINUTE:
            log.info("%s %s.", client, deed)

    def _check_caller(self, client: str, token: str) -> None:
        if not is_client_id(client):
            raise Refusal(Cause.MALFORMED, ID_RULE)
        if not 16 <= len(token) <= 128:
            raise Refusal(Cause.MALFORMED, "a token has 16 to 128 characters")
        if client in self.barred:
            raise Refusal(Cause.FORBIDDEN, f"{client} is barred")
        if self._roster and client not in self._roster:
            raise Refusal(Cause.FORBIDDEN, f"{client} is not on the roster")

    def _new_seat(self) -> int:
        seat = max((member.seat for member in self._members.values()), default=-1) + 1
        if len(self._members) >= self._limit:
            absent = [client for client in self._members if not self.is_present(client)]
            if not absent:
                raise Refusal(Cause.BUSY, f"the server is at its limit of {self._limit} clients")
            del self._members[min(absent, key=lambda client: self._members[client].last_seen)]
        return seat

    @staticmethod
    def _holds(member: Member, token: str) -> bool:
        return hmac.compare_digest(member.token_sha256, _digest(token))


def _digest(token: str) -> str:
    return hashlib.sha256(ascii(token).encode()).hexdigest()
