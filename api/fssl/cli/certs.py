"""The `fssl certs` commands."""

from pathlib import Path

import click

from fssl_common.errors import SettingsError
from fssl_common.runtime import commands

_dir = click.option("--dir", "root", type=commands.FOLDER, default="certs", show_default=True)
_days = click.option("--days", type=click.IntRange(1, 3650), default=365, show_default=True)
_hosts = click.option("--host", "hosts", multiple=True, help="A name or IP address by which clients reach the server.")
_operator = click.option("--operator", is_flag=True, help="An operator, who sees verdicts and cannot train.")
_names = click.argument("names", metavar="ID...", nargs=-1, required=True)


@click.group(cls=commands.Group)
def certs() -> None:
    """Make and manage certificates for mutual TLS. Each party gets one folder, for its --tls."""


@certs.command()
@_dir
@_hosts
@click.option("--client", "clients", multiple=True, metavar="ID", help="Also add this client.")
@_days
def init(root: Path, hosts: tuple[str, ...], clients: tuple[str, ...], days: int) -> None:
    """Make an authority, and certificates for the server and an operator. What exists is kept."""
    from fssl_server.operator.certificates import Authority

    authority = Authority(root) if Authority.exists(root) else Authority.create(root)
    click.echo(f"The authority is in {root / 'authority'}. Keep it private, and off the server.")
    click.echo(f"Server: {authority.certify_server(hosts, days)}")
    if not authority.has("operator", "operator"):
        click.echo(f"Operator: {authority.add('operator', 'operator', days)}")
    for client in clients:
        if not authority.has("client", client):
            click.echo(f"Client {client}: {authority.add('client', client, days)}")


@certs.command()
@_names
@_dir
@_operator
@_days
def add(names: tuple[str, ...], root: Path, operator: bool, days: int) -> None:
    """Make a key and a certificate for each new client."""
    from fssl_server.operator.certificates import Authority

    for name in names:
        click.echo(f"{name}: {Authority(root).add('operator' if operator else 'client', name, days)}")


@certs.command()
@_names
@_dir
@_operator
@_days
def renew(names: tuple[str, ...], root: Path, operator: bool, days: int) -> None:
    """Issue a fresh certificate for a client's existing key."""
    from fssl_server.operator.certificates import Authority

    for name in names:
        folder = Authority(root).renew("operator" if operator else "client", name, days)
        click.echo(f"Send {folder / 'cert.pem'} to {name}.")


@certs.command()
@_dir
@_hosts
@_days
def server(root: Path, hosts: tuple[str, ...], days: int) -> None:
    """Renew the server's certificate, adding the given hosts."""
    from fssl_server.operator.certificates import Authority

    click.echo(f"Restart the server with {Authority(root).certify_server(hosts, days)}.")


@certs.command()
@click.argument("name", metavar="ID")
@click.option("--out", type=commands.FOLDER, default="tls", show_default=True)
def request(name: str, out: Path) -> None:
    """At a site: make a key that never leaves it, and a request for the operator to sign."""
    from fssl_server.operator.certificates import write_request

    click.echo(f"Send {write_request(out, name)} to the operator, and put the two files that come back in {out}.")


@certs.command()
@click.argument("request_file", metavar="REQUEST", type=commands.FILE)
@click.option("--id", "name", required=True, help="The id to certify. The request's own claim is ignored.")
@_dir
@_days
def sign(request_file: Path, name: str, root: Path, days: int) -> None:
    """Certify the key in a site's request as a client."""
    from fssl_server.operator.certificates import Authority

    folder = Authority(root).sign_request(request_file, name, days)
    click.echo(f"Send {folder / 'cert.pem'} and {folder / 'ca.pem'} back to {name}.")


@certs.command()
@_names
@_dir
@click.option("--lift", is_flag=True, help="Let them in again.")
def bar(names: tuple[str, ...], root: Path, lift: bool) -> None:
    """Shut ids out, at once. --dir may also be the --tls folder on the server's machine."""
    from fssl_server.operator.certificates import set_barred

    if "server" in names:
        raise SettingsError("Barring the name `server` would fail the server's own health checks.")
    file = set_barred(root, names, not lift)
    click.echo(f"{file} bars: {', '.join(file.read_text().split()) or 'nobody'}. The server needs no restart.")
    click.echo("`fssl status` shows whether a client is still present.")
