"""The fssl-server command."""

from pathlib import Path
from typing import Any

import click

from fssl_common.runtime import commands
from fssl_common.runtime.logs import start_logging


@click.command("fssl-server", cls=commands.Command, context_settings=commands.HELP_OPTIONS)
@click.option("--defense", metavar="NAME", help="See `fssl list defenses`. Default: triggerscan.")
@click.option("--listen", metavar="HOST:PORT", help=f"Default: {commands.DEFAULT_ADDRESS}.")
@click.option(
    "--run-dir", type=commands.FOLDER, help=f"Resumed if it holds a run. Default: {commands.DEFAULT_RUN_DIR}."
)
@click.option("--rounds", type=int, help="Default: 20.")
@click.option("--min-clients", type=int, help="Clients that must join before the first round. Default: 3.")
@click.option(
    "--data",
    metavar="NAME|private",
    help="What the clients train on: digits, cifar10, cifar100, stl10, gtsrb, mnist, tiny-imagenet, or "
    "private images of their own. Default: private with --inspection-data, else digits.",
)
@click.option("--task", type=click.Choice(["simclr", "supervised"]), help="Default: simclr, which needs no labels.")
@click.option("--inspection-data", metavar="PATH", help="About 100 images that no client sees.")
@click.option("--initial-weights", type=commands.FILE, help="A safetensors file to start from.")
@click.option("--monitor-data", metavar="PATH", help="Labelled images, to log each model's accuracy.")
@click.option("--change-settings", is_flag=True, help="Resume although the settings differ from the run's.")
@commands.device_option
@commands.config_option
@commands.set_option
@commands.tls_option
@commands.insecure_option
@click.version_option(package_name="fssl")
def main(config: Path | None, assignments: tuple[str, ...], change_settings: bool, **flags: Any) -> None:
    """Run a federation's server: select clients, inspect their uploads, and aggregate those it accepts.

    `fssl list settings` shows every key that --config and --set take.
    """
    from fssl_server.settings import server_settings

    for flag, key in {
        "defense": "defense.name",
        "data": "data.name",
        "task": "task.name",
        "inspection_data": "inspection.data",
    }.items():
        flags[key] = flags.pop(flag)
    settings = server_settings(commands.gather_settings(config, flags, assignments))
    start_logging(settings.log_format, "fssl_server")

    from fssl_server.transport.serve import serve

    serve(settings, change_settings)
