"""A real server and real clients, each a process that runs its own command, over gRPC on loopback."""

import importlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType

from fssl_common.errors import FsslError
from fssl_common.runtime.files import PRIVATE_FOLDER
from fssl_common.settings.base import Settings
from fssl_common.settings.layers import write_toml
from fssl_lab.experiment.parties import SERVER, Parties
from fssl_lab.launchers.plugins import unpack_plugins
from fssl_server.storage.run_folder import RunFolder

POLL_SECONDS = 0.1
STOP_SECONDS = 5

# Parties are forked from a helper that has imported PyTorch and done nothing else, so no channel or
# thread crosses a fork. That saves each of them seconds of imports, and most of its memory.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "fssl_client.participant", "fssl_server.rounds.federation"])


def start_party(package: str, arguments: list[str], log: Path, plugins: bytes = b"") -> BaseProcess:
    """Runs the command in the `cli` module of `package` (fssl_server, say). It ends when this process does."""
    process = _context.Process(target=_run_command, args=(package, arguments, log, plugins, dict(os.environ)))
    # Or multiprocessing would run the user's script again in each party.
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = script
    return process


def _run_command(package: str, arguments: list[str], log: Path, plugins: bytes, environment: dict[str, str]) -> None:
    os.environ.clear()  # The helper's is that of the first launch.
    os.environ.update(environment)
    os.setsid()  # Ctrl-C goes to the launcher alone, which stops the parties in order.
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    if plugins:
        unpack_plugins(plugins)
    importlib.import_module(f"{package}.cli").main(arguments)


def _exit_with_launcher() -> None:
    """Holds even where the launcher is killed and cleans up nothing."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)


def stop_parties(parties: list[BaseProcess]) -> None:
    for party in parties:
        party.terminate()
    deadline = time.monotonic() + STOP_SECONDS
    for party in parties:
        party.join(max(0, deadline - time.monotonic()))
        party.kill()
        party.join()


def run_processes(parties: Parties, plugins: bytes, logs: Path, on_progress: Callable[[], None]) -> None:
    folder = RunFolder(parties.server.run_dir)
    logs.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    started: dict[str, BaseProcess] = {}

    def start(name: str, package: str, settings: Settings) -> None:
        config = parties.folder / name / "settings.toml"
        config.parent.mkdir(exist_ok=True)
        write_toml(config, settings)
        started[name] = start_party(package, ["--config", str(config)], logs / f"{name}.log", plugins)

    def pause() -> None:
        time.sleep(POLL_SECONDS)
        for name, party in started.items():
            if party.exitcode:
                log = logs / f"{name}.log"
                last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
                raise FsslError(f"{name} ended with code {party.exitcode}. The end of {log}:\n{last_lines}")

    try:
        folder.address.unlink(missing_ok=True)
        start(SERVER, "fssl_server", parties.server)
        while not folder.address.exists():
            pause()
        address = folder.address.read_text()
        for client in parties.clients:
            start(client.id, "fssl_client", client.model_copy(update={"server": address}))
        reported = 0
        while started[SERVER].is_alive():
            if (logged := folder.log.stat().st_size) != reported:
                reported = logged
                on_progress()
            pause()
        pause()
        if len(folder.records()) < parties.server.rounds:
            raise FsslError(f"The server was stopped early. See {logs / SERVER}.log.")
        on_progress()
    finally:
        stop_parties(list(started.values()))
