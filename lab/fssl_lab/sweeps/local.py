"""A sweep's runs as processes on this machine."""

import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from fssl_common.runtime import devices
from fssl_common.runtime.limits import usable_cores
from fssl_common.settings.layers import write_toml
from fssl_lab.experiment.settings import Experiment
from fssl_lab.launchers.plugins import pack_plugins
from fssl_lab.launchers.processes import start_party, stop_parties
from fssl_lab.sweeps.results import Work

POLL_SECONDS = 0.2

Endings = Generator[tuple[Work, str | None], None, None]
"""Each run as it ends, with what went wrong, if anything did."""


def run_locally(todo: Sequence[Work], runs: Path, jobs: int | None) -> Endings:
    first = todo[0].runnable
    slots, gpus = max(1, usable_cores() // first.threads), _gpus(first)
    jobs = min(len(todo), jobs or len(gpus) or slots)
    waiting = list(reversed(todo))
    running: dict[BaseProcess, Work] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                work = waiting.pop()
                out = runs / work.key
                out.mkdir(mode=0o700, parents=True, exist_ok=True)
                placing: dict[str, Any] = {}
                if own_gpus := _gpus(work.runnable):
                    placing["device"] = min(own_gpus, key=[other.runnable.device for other in running.values()].count)
                elif jobs > 1 and not work.runnable.workers:
                    placing["workers"] = max(1, slots // jobs)
                work = replace(work, runnable=work.runnable.model_copy(update=placing))
                write_toml(file := out.absolute() / "experiment.toml", work.runnable)
                plugins = pack_plugins(work.runnable)
                running[start_party("fssl_lab.sweeps", [str(file)], out / "run.log", plugins)] = work
            time.sleep(POLL_SECONDS)
            for process in [process for process in running if not process.is_alive()]:
                work = running.pop(process)
                yield (
                    work,
                    _failure(runs / work.key / "run.log", process.exitcode) if process.exitcode else None,
                )
    finally:
        stop_parties(list(running))


def _gpus(experiment: Experiment) -> list[str]:
    return [str(device) for device in devices.usable_devices(experiment.device) if device.type == "cuda"]


def _failure(log: Path, code: int) -> str:
    _, found, message = log.read_text(errors="replace").rpartition("Error: ")
    return (" ".join(message.split())[:500] if found and code > 0 else f"It ended with code {code}.") + f" See {log}."
