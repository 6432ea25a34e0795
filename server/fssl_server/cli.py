"""The fssl-server command."""

import logging
import os
import signal
import threading
from pathlib import Path
from typing import Any

import click

from fssl_common.runtime import allocator, commands
from fssl_common.runtime.logs import start_logging


@click.command("fssl-server", cls=commands.Command, context_settings=commands.HELP_OPTIONS)
@click.option("--defense", metavar="NAME|FILE.py:NAME", help="See `fssl list defenses`. Default: sentry.")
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
@click.option(
    "--task", metavar="NAME|FILE.py:NAME", help="See `fssl list tasks`. Default: simclr, which needs no labels."
)
@click.option("--inspection-data", metavar="PATH", help="About 100 images that no client sees.")
@click.option("--initial-weights", metavar="FILE|HUB-NAME", help="Where to start, such as timm/resnet18.a1_in1k.")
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

    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_our_fault)
    allocator.share_one_heap()
    stop = threading.Event()

    def stop_on_signals(address: str) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())

    serve(settings, change_settings, stop, stop_on_signals)
    if stop.is_set():
        os._exit(0)  # Python would wait for the thread of an abandoned defense. All is written and closed by now.


def _is_our_fault(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each request that is no valid message, with which a client could fill the log."""
    from google.protobuf.message import DecodeError

    return not (record.exc_info and isinstance(record.exc_info[1], DecodeError))
