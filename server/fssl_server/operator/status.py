"""Asking a running server how it is doing."""

from pathlib import Path

import grpc

from fssl_common.errors import LinkError
from fssl_common.runtime.commands import DEFAULT_ADDRESS, DEFAULT_RUN_DIR
from fssl_common.runtime.logs import printable
from fssl_common.runtime.tables import render_table
from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.addresses import check_transport, is_loopback, split_address
from fssl_common.wire.channels import explain_failure, open_channel
from fssl_common.wire.federation_pb2_grpc import FederationStub
from fssl_common.wire.tls import read_credentials
from fssl_server.storage.run_folder import OPERATOR_TOKEN, RunFolder


def fetch_status(address: str | None, run_dir: Path | None, tls: Path | None, insecure: bool) -> pb.Status:
    folder = RunFolder(run_dir or Path(DEFAULT_RUN_DIR))
    if address is None and folder.address.exists():
        address = folder.address.read_text().replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "localhost:")
    if address is None and run_dir:
        raise LinkError(f"No server is running in {run_dir}. `fssl report` shows a stopped run.")
    address = address or DEFAULT_ADDRESS
    check_transport(address, tls, insecure)
    credentials = read_credentials(tls, "operator", "client", "server") if tls else None
    token_file = folder.path / OPERATOR_TOKEN
    # A token that was not asked for never goes to another machine.
    use_token = not tls and token_file.exists() and (run_dir or is_loopback(split_address(address)[0]))
    request = pb.GetStatusRequest(operator_token=token_file.read_text(errors="replace").strip() if use_token else "")
    try:
        with open_channel(address, credentials) as channel:
            status: pb.Status = FederationStub(channel).GetStatus(request, timeout=10)
            return status
    except grpc.RpcError as error:
        raise LinkError(f"No status from {address}: {explain_failure(error, address, credentials)}.") from error


def status_text(status: pb.Status) -> str:
    headline = f"Round {status.round} of {status.rounds}: {pb.Status.Phase.Name(status.phase).lower()}."
    if not status.operator:
        return f"{headline}\nClients' records need an operator's --tls folder, or without TLS the --run-dir."
    headline += f" Defense: {status.defense}." + (f" Waiting for {status.waiting_for}." if status.waiting_for else "")
    headline += f" In the last round, {status.warning}." if status.warning else ""
    rows = [
        (
            client.id,
            "awaited" if client.id in status.awaited else None,
            "yes" if client.present else "no",
            client.accepted,
            client.rejected,
            client.refused,
            client.missed,
            client.left_out_in_a_row,
            client.last_reason,
        )
        for client in status.clients
    ]
    headings = [
        "client",
        "now",
        "present",
        "accepted",
        "rejected",
        "refused",
        "missed",
        "out in a row",
        "last reason",
    ]
    return f"{printable(headline)}\n{render_table(headings, rows)}"
