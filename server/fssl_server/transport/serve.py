"""Listening on a port, and serving one run there."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fssl_common.errors import LinkError, RoundError, RunFolderError, SettingsError
from fssl_common.runtime import devices
from fssl_common.runtime.files import write_atomically
from fssl_common.runtime.limits import allow_open_files
from fssl_common.runtime.tables import percent
from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.addresses import check_transport
from fssl_common.wire.channels import SERVER_OPTIONS
from fssl_common.wire.federation_pb2_grpc import add_FederationServicer_to_server
from fssl_common.wire.tls import Credentials, read_credentials
from fssl_server.rounds.announcements import log_recipe
from fssl_server.rounds.coordinator import Phase
from fssl_server.rounds.federation import Federation, open_federation
from fssl_server.settings import ServerSettings
from fssl_server.storage.run_folder import OPERATOR_TOKEN
from fssl_server.transport.callers import Gate
from fssl_server.transport.driver import Driver
from fssl_server.transport.metrics import Metrics
from fssl_server.transport.service import Service

log = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Federation"].full_name
RESUMABLE = "No committed round is lost: mend that, and run the same command."
# A client has a connection for its calls and one for a transfer, and its upload has a file.
FILES_PER_CLIENT = 3
OTHER_FILES = 100


def serve(
    settings: ServerSettings,
    change_settings: bool = False,
    stop: threading.Event | None = None,
    on_listening: Callable[[str], None] = lambda address: None,
) -> bool:
    """Until the run has finished, which it returns, or `stop` is set. An abandoned defense may still be at work."""
    check_transport(settings.listen, settings.tls, settings.insecure)
    credentials = read_credentials(settings.tls, "server") if settings.tls else None
    settings, stop = _fitted_to_open_files(settings), stop or threading.Event()
    return asyncio.run(_serve(settings, credentials, change_settings, stop, on_listening))


def _fitted_to_open_files(settings: ServerSettings) -> ServerSettings:
    """Past the system's limit, the server could not even read the uploads that it has."""
    wanted = FILES_PER_CLIENT * settings.limits.clients + OTHER_FILES
    if (files := allow_open_files(wanted)) == wanted:
        return settings
    room = (files - OTHER_FILES) // FILES_PER_CLIENT
    problem = f"This process may open {files} files, which is enough for {max(0, room)} clients."
    remedy = f"For {settings.limits.clients}, raise the limit to {wanted}: ulimit -n, or LimitNOFILE under systemd."
    asked = settings.limits.clients if "clients" in settings.limits.model_fields_set else 1
    if room < max(asked, settings.min_clients or 0, settings.clients_per_round or 0, len(settings.roster)):
        raise SettingsError(f"{problem} {remedy}")
    log.warning("%s No more can join. %s", problem, remedy)
    return settings.model_copy(update={"limits": settings.limits.model_copy(update={"clients": room})})


async def _serve(
    settings: ServerSettings,
    credentials: Credentials | None,
    change_settings: bool,
    stop: threading.Event,
    on_listening: Callable[[str], None],
) -> bool:
    server = grpc.aio.server(options=SERVER_OPTIONS)
    address = _bind(server, settings.listen, credentials)
    metrics, worker = Metrics(), ThreadPoolExecutor(1)
    with metrics.served(settings.metrics), open_federation(settings, change_settings=change_settings) as federation:
        folder = federation.folder
        service = Service(
            federation, Gate(federation.members, None if credentials else folder.token(OPERATOR_TOKEN)), worker
        )
        add_FederationServicer_to_server(service, server)
        checkup = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checkup, server)
        await checkup.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        driver = Driver(federation, service, metrics, worker, stop)
        await server.start()
        try:
            on_listening(address)
            write_atomically(folder.address, address.encode())
            _log_start(federation, address)
            await driver.run()
            return federation.coordinator.phase is Phase.FINISHED
        except RoundError as error:
            if federation.coordinator.phase is Phase.FINISHED:
                raise
            raise RoundError(f"{error} {RESUMABLE}") from error.__cause__
        except Exception as error:
            if isinstance(error, OSError):
                raise RunFolderError(f"Cannot write to {folder.path}: {error.strerror}. {RESUMABLE}") from error
            if devices.is_shortage(error):
                raise RoundError(f"This machine failed: {error!r:.300}. {RESUMABLE}") from error
            raise
        finally:
            await server.stop(grace=0.2)
            worker.shutdown(wait=False, cancel_futures=True)
            folder.address.unlink(missing_ok=True)


def _bind(server: grpc.aio.Server, address: str, credentials: Credentials | None) -> str:
    try:
        if credentials is None:
            port = server.add_insecure_port(address)
        else:
            pairs = [(credentials.key, credentials.certificate)]
            tls = grpc.ssl_server_credentials(pairs, credentials.authority, require_client_auth=True)
            port = server.add_secure_port(address, tls)
    except RuntimeError as error:
        raise LinkError(f"Cannot listen on {address}: the port is taken, or the host is not this one.") from error
    return f"{address.rpartition(':')[0]}:{port}"


def _log_start(federation: Federation, address: str) -> None:
    settings, done = federation.settings, federation.coordinator.committed
    log.info(
        "Listening on %s (%s). Defense: %s. Data: %s. Encoder: %s. Device: %s. Run folder: %s.",
        address,
        "mutual TLS" if settings.tls else "plain text",
        federation.defense_name,
        settings.data.name,
        settings.model.encoder,
        devices.describe(federation.device),
        settings.run_dir,
    )
    log_recipe(settings, federation.encoder_rate())
    if federation.first_accuracy is not None:
        log.info("The first model's accuracy is %s.", percent(federation.first_accuracy))
    if federation.coordinator.phase is Phase.FINISHED:
        log.warning("This run has finished with round %d. To train, raise --rounds or give another --run-dir.", done)
    elif done:
        log.info("Resuming after round %d.", done)
