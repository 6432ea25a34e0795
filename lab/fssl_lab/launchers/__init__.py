"""Two ways to run a test bed to its last round. Both resume, and on a CPU both give the same bits."""

from collections.abc import Callable
from pathlib import Path

from fssl_lab.experiment.parties import Parties
from fssl_lab.experiment.settings import Experiment
from fssl_lab.launchers.inline import run_inline
from fssl_lab.launchers.processes import run_processes
from fssl_server.storage.run_folder import RunFolder


def launch(bed: Parties, experiment: Experiment, logs: Path, on_progress: Callable[[], None]) -> None:
    """`on_progress` is called after rounds were committed."""
    # It would reserve the ids for an earlier launch's clients, which died with that launch.
    RunFolder(bed.server.run_dir).members.unlink(missing_ok=True)
    if experiment.launcher == "inline":
        run_inline(bed, experiment.workers, on_progress)
    else:
        run_processes(bed, logs, on_progress)
