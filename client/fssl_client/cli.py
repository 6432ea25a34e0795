"""The fssl-client command."""

from pathlib import Path
from typing import Any

import click

from fssl_common.runtime import allocator, commands
from fssl_common.runtime.logs import start_logging


@click.command("fssl-client", cls=commands.Command, context_settings=commands.HELP_OPTIONS)
@click.option("--server", metavar="HOST:PORT", help=f"Default: {commands.DEFAULT_ADDRESS}.")
@click.option("--id", metavar="NAME", help="Default: the certificate's name, or a random one.")
@click.option("--data", metavar="PATH", help="Your images. Default: a shard of the federation's named data set.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Save the finished encoder here.")
@commands.plugin_option
@commands.device_option
@commands.tls_option
@commands.insecure_option
@click.option("--role", type=click.Choice(["benign", "malicious"]), help="Default: benign.")
@click.option("--attack", metavar="NAME|FILE.py:NAME", help="See `fssl list attacks`. Default: badencoder.")
@click.option("--trigger", metavar="single|coordinated|patch|texture|noise|text:WORD|FILE", help="Default: single.")
@click.option("--trigger-part", type=int, metavar="K", help="Of a coordinated trigger, 1 to 4. Default: from the id.")
@click.option("--target", metavar="CLASS", help="What stamped images should be taken for. Default: the last class.")
@click.option("--reference", type=commands.FILE, help="An image of the target class, as a picture or .npz.")
@commands.config_option
@commands.set_option
@click.version_option(package_name="fssl")
def main(config: Path | None, assignments: tuple[str, ...], **flags: Any) -> None:
    """Take part in a federation: train on local images and upload the weights.

    The malicious role is there to measure defenses on a test bed of your own.
    """
    from fssl_client.settings import ClientSettings
    from fssl_common.settings.base import validate

    flags["plugins"] = flags["plugins"] or None
    flags["attack.name"] = flags.pop("attack")
    for flag in ("trigger", "trigger_part", "target", "reference"):
        flags[f"attack.{flag}"] = flags.pop(flag)
    settings = validate(ClientSettings, commands.gather_settings(config, flags, assignments))
    start_logging(settings.log_format, "fssl_client")

    from fssl_client.session import run_client

    allocator.reuse_freed_memory()
    run_client(settings)
