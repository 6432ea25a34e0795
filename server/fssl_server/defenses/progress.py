"""How far a defense has come, for a server that watches it from another thread and may stop it."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


class Abandoned(BaseException):
    """Nobody waits for the round any more. It is no Exception, so that no rule catches it by accident."""


class Progress:
    def __init__(self) -> None:
        self.abandoned = False
        self.started = time.monotonic()
        self.step: tuple[str, int, int] = ("starting", 0, 0)
        """What it is doing, how many parts of that are done, and how many there are."""

    def check(self) -> None:
        if self.abandoned:
            raise Abandoned

    def begin(self, step: str, done: int = 0, total: int = 0) -> None:
        self.check()
        self.step = step, done, total

    def each(self, step: str, items: Sequence[Item]) -> Iterator[Item]:
        for done, item in enumerate(items):
            self.begin(step, done, len(items))
            yield item

    def __str__(self) -> str:
        step, done, total = self.step
        part = f", {done + 1} of {total}" if total else ""
        return f"{step}{part}; {time.monotonic() - self.started:.0f} s so far"
