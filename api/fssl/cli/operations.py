"""Commands for whoever looks after a server."""

from pathlib import Path

import click

from fssl_common.runtime import commands

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command(cls=commands.Command)
@click.option("--server", metavar="HOST:PORT", help=f"Default: the run folder's, or {commands.DEFAULT_ADDRESS}.")
@click.option(
    "--run-dir",
    type=commands.FOLDER,
    help=f"Without TLS, its token marks you as the operator. Default: {commands.DEFAULT_RUN_DIR}.",
)
@commands.tls_option
@commands.insecure_option
@json_option
def status(server: str | None, run_dir: Path | None, tls: Path | None, insecure: bool, as_json: bool) -> None:
    """Show a running server's round, whom it waits for, and each client's record."""
    from google.protobuf.json_format import MessageToJson

    from fssl_server.operator.status import fetch_status, status_text

    answer = fetch_status(server, run_dir, tls, insecure)
    if as_json:
        click.echo(MessageToJson(answer, True, always_print_fields_with_no_presence=True))
    else:
        click.echo(status_text(answer))


@click.command(cls=commands.Command)
@click.argument("run_dir", type=commands.FOLDER)
@click.option(
    "--to", "number", type=int, required=True, metavar="ROUND", help="The last round to keep; 0 is the start."
)
def rollback(run_dir: Path, number: int) -> None:
    """Return a stopped run to an earlier round. The later rounds are set aside, not deleted."""
    from fssl_server.operator.rollback import roll_back
    from fssl_server.storage.run_folder import RunFolder

    aside = roll_back(RunFolder(run_dir), number)
    click.echo(f"{run_dir} is back at round {number}. The later rounds are in {aside}.")


@click.command(cls=commands.Command)
@click.argument("run_dir", type=commands.FOLDER)
@click.argument("client")
def explain(run_dir: Path, client: str) -> None:
    """Say what was found against a client, and give the commands that shut it out and undo its work."""
    from fssl_server.operator.explain import explain
    from fssl_server.storage.run_folder import RunFolder

    click.echo("\n\n".join(explain(RunFolder(run_dir), client)))


@click.command(cls=commands.Command)
@click.argument("run_dir", type=commands.FOLDER)
def mend(run_dir: Path) -> None:
    """Make a damaged run folder usable again. All that is intact stays, and what is replaced is set aside."""
    from fssl_server.operator import mend
    from fssl_server.storage.run_folder import RunFolder

    click.echo("\n".join(mend.mend(RunFolder(run_dir))) or f"Nothing in {run_dir} is damaged.")


@click.command("list", cls=commands.Command)
@click.argument(
    "topic",
    type=click.Choice(["defenses", "attacks", "tasks", "encoders", "presets", "sweeps", "settings"]),
    required=False,
)
def list_(topic: str | None) -> None:
    """Show the defenses, attacks, tasks, encoders and presets with their settings; or the sweeps; or every setting."""
    from fssl.cli.catalogue import TOPICS

    for name in [topic] if topic else ["defenses", "attacks", "tasks", "encoders", "presets"]:
        click.echo(f"{name.upper()}\n\n{TOPICS[name]()}\n")
