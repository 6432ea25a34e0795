"""HOST:PORT, and where plain text is allowed."""

import ipaddress
import re
from pathlib import Path

from fssl_common.errors import SettingsError


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise SettingsError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051.")
    return match[1] or match[2], int(match[3])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_transport(address: str, tls: Path | None, insecure: bool) -> None:
    host, _ = split_address(address)
    if tls and insecure:
        raise SettingsError("Give --tls or --insecure, not both.")
    if not (tls or insecure or is_loopback(host)):
        raise SettingsError(
            f"{address} reaches beyond this machine, where plain text exposes the model. "
            "Give --tls DIR (see `fssl certs --help`), or --insecure on a network that you trust."
        )
