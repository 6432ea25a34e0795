"""A sweep's runs as processes on this machine."""

import time
from collections.abc import Generator, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

from fssl_common.runtime import devices
from fssl_common.settings.layers import write_toml
from fssl_lab.launchers.processes import start_party, stop_parties
from fssl_lab.sweeps.results import Work

POLL_SECONDS = 0.2

Endings = Generator[tuple[Work, str | None], None, None]
"""Each run as it ends, with what went wrong, if anything did."""


def run_locally(todo: Sequence[Work], runs: Path, jobs: int | None) -> Endings:
    first = todo[0].runnable
    slots = max(1, devices.usable_cores() // first.threads)
    jobs = min(len(todo), jobs or (1 if devices.pick_device(first.device).type == "cuda" else slots))
    waiting = list(reversed(todo))
    running: dict[BaseProcess, Work] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                work = waiting.pop()
                out = runs / work.key
                out.mkdir(mode=0o700, parents=True, exist_ok=True)
                sharing = {"workers": max(1, slots // jobs)} if jobs > 1 and not work.runnable.workers else {}
                write_toml(out / "experiment.toml", work.runnable.model_copy(update=sharing))
                arguments = [str(out.absolute() / "experiment.toml")]
                running[start_party("fssl_lab.sweeps", arguments, out / "run.log")] = work
            time.sleep(POLL_SECONDS)
            for process in [process for process in running if not process.is_alive()]:
                work = running.pop(process)
                yield (
                    work,
                    _failure(runs / work.key / "run.log", process.exitcode) if process.exitcode else None,
                )
    finally:
        stop_parties(list(running))


def _failure(log: Path, code: int) -> str:
    _, found, message = log.read_text(errors="replace").rpartition("Error: ")
    return (" ".join(message.split())[:500] if found and code > 0 else f"It ended with code {code}.") + f" See {log}."
