"""Cutting a file into messages, and checking it as it arrives."""

import hashlib
from collections.abc import Iterator

MAX_CHUNK_BYTES = 1 << 20
"""What the protocol allows."""
CHUNK_BYTES = 1 << 18
"""What fssl sends on a slow link. Each chunk is a sign of life, and at 25 kB/s one of these comes every 10 seconds."""


class TransferError(Exception):
    """The bytes that came are not the bytes that were declared."""


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def cut(content: bytes, large: bool = False, lane: int = 0, lanes: int = 1) -> Iterator[bytes]:
    size = MAX_CHUNK_BYTES if large else CHUNK_BYTES
    for start in range(lane * size, len(content), lanes * size):
        yield content[start : start + size]


class Tally:
    """Holds a stream to its declared length and digest: a cut stream can look like a finished one."""

    def __init__(self, size: int, digest: str) -> None:
        self._size, self._digest = size, digest
        self._received = 0
        self._hash = hashlib.sha256()

    def add(self, chunk: bytes) -> bytes:
        self._received += len(chunk)
        if self._received > self._size:
            raise TransferError(f"more than the declared {self._size} bytes came")
        self._hash.update(chunk)
        return chunk

    def finish(self) -> None:
        if self._received != self._size:
            raise TransferError(f"only {self._received} of the declared {self._size} bytes came")
        if self._hash.hexdigest() != self._digest:
            raise TransferError("the SHA-256 is not the declared one")
