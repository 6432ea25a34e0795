"""Saying no to one client, at no cost to the others."""

from enum import Enum


class Cause(Enum):
    """Each value is the gRPC status code that the cause travels as."""

    MALFORMED = "INVALID_ARGUMENT"
    DAMAGED = "DATA_LOSS"
    STALLED = "DEADLINE_EXCEEDED"
    NOT_AWAITED = "FAILED_PRECONDITION"
    NOT_JOINED = "UNAUTHENTICATED"
    FORBIDDEN = "PERMISSION_DENIED"
    ID_TAKEN = "ALREADY_EXISTS"
    BUSY = "RESOURCE_EXHAUSTED"
    UNAVAILABLE = "UNAVAILABLE"


class Refusal(Exception):
    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(reason)
        self.cause, self.reason = cause, reason
