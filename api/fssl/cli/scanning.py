"""Commands for one finished encoder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fssl.cli.operations import json_option
from fssl_common.runtime import commands
from fssl_common.runtime.logs import start_logging

if TYPE_CHECKING:
    from fssl_server.operator.model_files import Examination

_NEW_FILE = click.Path(dir_okay=False, path_type=Path)


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        commands.set_option,
        commands.device_option,
        commands.plugin_option,
        click.option("--seed", type=int, help="Default: 0. Another one is a second try."),
        click.option("--images", type=int, help="How many of the pictures are used. Default: 100."),
        click.option("--data", metavar="PATH|NAME", help="Pictures, with or without labels. Default: a run's own."),
        click.argument("model", type=click.Path(path_type=Path)),
    ):
        command = option(command)
    return command


def _settings(flags: dict[str, Any]) -> "Examination":
    from fssl_common.settings.base import validate
    from fssl_server.operator.model_files import Examination

    start_logging("text")
    assignments = flags.pop("assignments")
    return validate(Examination, commands.gather_settings(None, flags, assignments))


@click.command(cls=commands.Command)
@_shared_options
@click.option("--evidence", type=_NEW_FILE, metavar="FILE.png", help="A new file for the mark that works best.")
@json_option
def scan(model: Path, evidence: Path | None, as_json: bool, **flags: Any) -> None:
    """Search one encoder for a backdoor's trigger.

    MODEL is a file, a run folder or a hub's name. For a file that fssl did not write, name its architecture:
    --set model.encoder=timm:NAME.
    """
    from fssl_server.operator.model_files import scan_file

    result = scan_file(model, _settings(flags), evidence)
    figures = {key: getattr(result, key) for key in ("suspect", "confidence", "score", "limit")}
    click.echo(json.dumps(figures | {"summary": str(result)}, indent=2) if as_json else result)


@click.command(cls=commands.Command)
@_shared_options
@click.option("--out", type=_NEW_FILE, required=True, metavar="FILE.safetensors", help="A new file.")
def repair(model: Path, out: Path, **flags: Any) -> None:
    """Teach one encoder to ignore marks on pictures, which weakens or removes a backdoor. MODEL is as for scan."""
    from fssl_server.operator.model_files import repair_file

    result = repair_file(model, _settings(flags), out)
    click.echo(f"Before: {result.before}\nAfter: {result.after}")
    click.echo(
        f"Plain pictures moved by {result.drift:.2f} standard deviations. `fssl evaluate` measures the accuracy."
    )
    click.echo(f"The repaired encoder is in {out}.")
