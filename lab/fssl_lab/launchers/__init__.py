"""Two ways to run an experiment's parties to the last round. Both resume, and on a CPU both give the same bits."""

from collections.abc import Callable
from pathlib import Path

from fssl_lab.experiment.parties import Parties
from fssl_lab.experiment.setup import Setup
from fssl_lab.launchers.inline import run_inline
from fssl_lab.launchers.plugins import pack_plugins
from fssl_lab.launchers.processes import run_processes
from fssl_server.storage.run_folder import RunFolder


def launch(parties: Parties, setup: Setup, logs: Path, on_progress: Callable[[], None]) -> None:
    """`on_progress` is called after rounds were committed."""
    # It would reserve the ids for an earlier launch's clients, which died with that launch.
    RunFolder(parties.server.run_dir).members.unlink(missing_ok=True)
    experiment = setup.experiment
    # Each process on a GPU takes a good part of its memory before it does any work.
    if experiment.launcher == "inline" or (experiment.launcher == "auto" and setup.device.type != "cpu"):
        run_inline(parties, experiment.workers, on_progress)
    else:
        run_processes(parties, pack_plugins(experiment), logs, on_progress)
