"""gRPC options for both ends, each with its reason."""

import os

import grpc

from fssl_common.errors import LinkError
from fssl_common.wire.addresses import is_loopback, split_address
from fssl_common.wire.chunks import MAX_CHUNK_BYTES
from fssl_common.wire.tls import Credentials

CLIENT_HEADER = "fssl-client"
TOKEN_HEADER = "fssl-token"

UPLOAD_WINDOW = MAX_CHUNK_BYTES
"""What one connection may send ahead of the server's reading."""
MAX_LANES = 16

# A ping waits in a slow link's buffers behind a whole window of a transfer: 3 minutes for 4 MiB at 25 kB/s.
PATIENT_PING_MS = 600_000
QUICK_PING_MS = 30_000


def _pings(timeout_ms: int) -> list[tuple[str, int]]:
    """They keep a link open through long training, and find a dead one."""
    return [
        ("grpc.keepalive_time_ms", 20_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        # Which of these two counts depends on the gRPC release.
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
    ]


SERVER_OPTIONS = [
    *_pings(PATIENT_PING_MS),
    # By default a server drops clients that ping more than once in five minutes.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # By default a second server shares the port in silence.
    ("grpc.so_reuseport", 0),
    # These bound what one connection can make the server buffer.
    ("grpc.max_receive_message_length", MAX_CHUNK_BYTES + 1024),
    ("grpc.max_concurrent_streams", 16),
    # By default the window grows to many chunks, for each of a thousand clients. A far one takes several lanes instead.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", UPLOAD_WINDOW),
]
_CLIENT_OPTIONS = [
    # The default grows to two minutes, long after a restarted server is back.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # A host that was not up yet is otherwise looked up again only after 30 seconds.
    ("grpc.dns_min_time_between_resolutions_ms", 2_000),
    # Each channel gets a connection of its own, with its own buffers and stream allowance.
    ("grpc.use_local_subchannel_pool", 1),
]


def open_channel(address: str, credentials: Credentials | None, ping_timeout_ms: int = QUICK_PING_MS) -> grpc.Channel:
    # gRPC would send loopback through https_proxy too.
    proxy = ("grpc.enable_http_proxy", int(not is_loopback(split_address(address)[0])))
    options = [*_CLIENT_OPTIONS, *_pings(ping_timeout_ms), proxy]
    if credentials is None:
        return grpc.insecure_channel(address, options)
    tls = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.certificate)
    return grpc.secure_channel(address, tls, options)


def explain_failure(error: grpc.RpcError, address: str, credentials: Credentials | None) -> str:
    """Puts a failed call in words. Raises where the certificates are at fault, which no retry mends."""
    details: str = error.details() or error.code().name
    if "is not in peer certificate" in details or "Hostname Verification" in details:
        raise LinkError(
            f"The server's certificate does not cover the address {address}. Use a name that it covers, "
            "or have the operator add this one: fssl certs server --host NAME."
        )
    if "CERTIFICATE_VERIFY_FAILED" in details:
        raise LinkError(
            f"The certificate of the server at {address} has expired, or is from another authority than "
            "the ca.pem in your --tls folder."
        )
    if "WRONG_VERSION_NUMBER" in details:
        raise LinkError(f"The server at {address} does not use TLS.")
    if "Connection refused" in details:
        proxies = [name for name in ("grpc_proxy", "https_proxy", "http_proxy") if os.environ.get(name)]
        direct = not proxies or is_loopback(split_address(address)[0])
        return "nothing listens there" + ("" if direct else f", or at the proxy in ${proxies[0]}")
    if "failed to connect" in details and ("Socket closed" in details or "reset" in details):
        likely = "does not accept this certificate" if credentials else "wants --tls"
        return f"it hung up; it is restarting, or it {likely}"
    return details
