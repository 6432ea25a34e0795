"""What each process of a local sweep runs."""

from pathlib import Path

import click

from fssl_common.runtime import allocator, commands
from fssl_common.runtime.logs import start_logging
from fssl_lab.display import Display
from fssl_lab.experiment.runner import run_experiment
from fssl_lab.experiment.settings import load_experiment


@click.command(cls=commands.Command)
@click.argument("file", type=commands.FILE)
def main(file: Path) -> None:
    """Run the experiment in FILE, in the folder that holds it."""
    start_logging("text")
    allocator.reuse_freed_memory()
    run_experiment(load_experiment(str(file)), file.parent, Display())
