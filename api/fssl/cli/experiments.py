"""Commands that run experiments."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fssl_common.runtime import allocator, commands
from fssl_common.runtime.logs import start_logging

if TYPE_CHECKING:
    from fssl_lab.experiment.settings import Experiment

_KEYS = {"data": "data.name", "defense": "defense.name", "attack": "attack.name", "trigger": "attack.trigger"}


def experiment_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.argument("source", metavar="PRESET|FILE"),
        click.option("--out", type=commands.FOLDER, required=True, help="The folder to write."),
        click.option("--data", metavar="NAME|PATH", help="A data set's name, a folder of pictures, or .npz files."),
        click.option("--defense", metavar="NAME|FILE.py:NAME", help="See `fssl list defenses`."),
        click.option("--attack", metavar="NAME|FILE.py:NAME|none", help="See `fssl list attacks`."),
        click.option("--trigger", metavar="NAME|text:WORD|FILE", help="See attack.trigger in `fssl list attacks`."),
        click.option("--rounds", type=int, help="Rounds after pre-training."),
        click.option("--seed", type=int),
        commands.device_option,
        commands.set_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _given(assignments: tuple[str, ...], flags: dict[str, Any]) -> dict[str, Any]:
    start_logging("text")
    allocator.reuse_freed_memory()
    return commands.gather_settings(None, {_KEYS.get(flag, flag): value for flag, value in flags.items()}, assignments)


def experiment_from(source: str, assignments: tuple[str, ...], flags: dict[str, Any]) -> "Experiment":
    from fssl_lab.experiment.settings import load_experiment

    return load_experiment(source, _given(assignments, flags))


@click.command(cls=commands.Command)
@experiment_options
@click.option(
    "--launcher", type=click.Choice(["auto", "processes", "inline"]), help="Default: processes, or on a GPU inline."
)
def run(source: str, out: Path, assignments: tuple[str, ...], **flags: Any) -> None:
    """Run one experiment: clean pre-training, then an attack against a defense.

    The same command resumes an interrupted run.
    """
    given = _given(assignments, flags)

    from fssl import experiments
    from fssl_lab.experiment.description import SUMMARY_FILE
    from fssl_lab.measure.figures import summary_table
    from fssl_server.storage.run_folder import RunFolder

    summary = experiments.run(source, out, settings=given)
    click.echo(summary_table(RunFolder(out).records()[-1].defense, summary))
    click.echo(f"\nWritten to {out / SUMMARY_FILE}")


@click.command(cls=commands.Command)
@click.option("--out", type=commands.FOLDER, default="runs/demo", show_default=True)
@commands.device_option
@commands.set_option
def demo(out: Path, assignments: tuple[str, ...], **flags: Any) -> None:
    """Watch two attackers, without and with defenses. It downloads nothing, and takes a few minutes."""
    experiment = experiment_from("demo", assignments, flags)

    from fssl_lab.demo import run_demo

    click.echo(run_demo(experiment, out))


@click.command(cls=commands.Command)
@experiment_options
def compose(source: str, out: Path, assignments: tuple[str, ...], **flags: Any) -> None:
    """Write an experiment as a Docker Compose test bed, a container for each party, under mutual TLS."""
    experiment = experiment_from(source, assignments, flags)

    from fssl_lab.display import Display
    from fssl_lab.launchers.compose import RUN, write_compose_bed

    write_compose_bed(experiment, out, Display())
    click.echo(
        "Build the image once, in fssl's source folder:\n  docker build -f deploy/Dockerfile -t fssl:cpu .\n"
        f"Then:\n  docker compose -f {shlex.quote(str(out / 'compose.yaml'))} up\n"
        f"  fssl score {shlex.quote(str(out / RUN))}"
    )


@click.command(cls=commands.Command)
@click.argument("run_dir", type=commands.FOLDER)
def score(run_dir: Path) -> None:
    """Measure the rounds that a compose test bed has run, and write its summary.json."""
    from fssl_common import registry
    from fssl_lab.experiment.description import saved_experiment
    from fssl_lab.experiment.runner import score_run
    from fssl_lab.measure.figures import summary_table

    start_logging("text")
    experiment = saved_experiment(run_dir)
    summary = score_run(experiment, run_dir)
    click.echo(summary_table(registry.bare(experiment.defense.name), summary))
    click.echo(f"\nAfter {summary.rounds} of {experiment.rounds} rounds.")


@click.command("check-gpu", cls=commands.Command)
@click.argument("source", metavar="[PRESET|FILE]", default="paper")
@click.option("--device", metavar="cuda|cuda:N|cpu", default="cuda", show_default=True)
@commands.set_option
def check_gpu(source: str, assignments: tuple[str, ...], **flags: Any) -> None:
    """Compare the GPU's results with the CPU's, and time a round of the paper preset on random images."""
    experiment = experiment_from(source, assignments, flags)

    from fssl_common.errors import FsslError
    from fssl_common.runtime import devices
    from fssl_lab.measure.device_check import DeviceCheck

    experiment.check_parts()
    device = devices.pick_device(experiment.device)
    click.echo(", ".join(f"{key}: {value}" for key, value in devices.hardware(device).items()))
    check, failed = DeviceCheck(experiment, device), []
    for found in check.comparisons():
        verdict = "ok" if found.passed else "DIFFERS"
        click.echo(f"{verdict:8}{found.what}: off by {found.difference:.1e}, with a limit of {found.limit:g}")
        failed += [] if found.passed else [found.what]
    for what, seconds in check.timings():
        click.echo(f"{seconds:6.2f} s  {what}")
    if failed:
        raise FsslError(f"These differ from the CPU's: {', '.join(failed)}.")
