"""Live progress: bars in a terminal, and plain lines in a log."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fssl_common.runtime.logs import printable


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    @contextmanager
    def bar(self, title: str, total: int, silent_in_logs: bool = False) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes how many are done."""
        live = self._console.is_terminal
        time_left = TimeRemainingColumn(elapsed_when_finished=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), time_left
        with Progress(*columns, console=self._console, disable=not live, speed_estimate_period=math.inf) as progress:
            bar, shown = progress.add_task(title, total=total), -1

            progress.update(bar, advance=1e-9)  # A first sample, so that one finished step gives an estimate.

            def advance(done: int) -> None:
                nonlocal shown
                progress.update(bar, completed=done)
                if not (live or silent_in_logs) and done * 10 // total > shown:
                    shown = done * 10 // total
                    left = progress.tasks[0].time_remaining
                    estimate = f", about {left / 60:.0f} min left" if left and left > 60 else ""
                    self.say(f"{title}: {done} of {total}{estimate}")

            yield advance
