"""The server process: listens, drives the rounds, and stops cleanly."""

import asyncio
import contextlib
import logging
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fssl_common.errors import LinkError, RunFolderError
from fssl_common.runtime import allocator, devices
from fssl_common.runtime.files import write_atomically
from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.addresses import check_transport
from fssl_common.wire.channels import SERVER_OPTIONS
from fssl_common.wire.federation_pb2_grpc import add_FederationServicer_to_server
from fssl_common.wire.tls import Credentials, read_barred, read_credentials
from fssl_server.rounds.coordinator import Phase
from fssl_server.rounds.federation import Federation, open_federation
from fssl_server.settings import ServerSettings
from fssl_server.storage.run_folder import OPERATOR_TOKEN
from fssl_server.transport.callers import Gate
from fssl_server.transport.metrics import Metrics
from fssl_server.transport.service import Service

log = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Federation"].full_name
TICK_SECONDS = 0.25
SAVE_SECONDS = 1
REMINDER_SECONDS = 30
FAREWELL_SECONDS = 300


def serve(settings: ServerSettings, change_settings: bool = False) -> None:
    check_transport(settings.listen, settings.tls, settings.insecure)
    credentials = read_credentials(settings.tls, "server") if settings.tls else None
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_our_fault)
    allocator.share_one_heap()
    asyncio.run(_serve(settings, credentials, change_settings))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each request that is no valid message, with which a client could fill the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], DecodeError))


async def _serve(settings: ServerSettings, credentials: Credentials | None, change_settings: bool) -> None:
    server = grpc.aio.server(options=SERVER_OPTIONS)
    address = _bind(server, settings.listen, credentials)
    metrics = Metrics()
    if settings.metrics:
        metrics.serve(settings.metrics)
    with (
        open_federation(settings, change_settings=change_settings) as federation,
        ThreadPoolExecutor(1) as worker,
    ):
        folder = federation.folder
        gate = Gate(federation.members, None if credentials else folder.private_text(OPERATOR_TOKEN))
        service = Service(federation, gate, worker)
        add_FederationServicer_to_server(service, server)
        checkup = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checkup, server)
        await checkup.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        driver = _Driver(federation, service, metrics, worker)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, driver.stop)
        await server.start()
        try:
            write_atomically(folder.address, address.encode())
            _log_start(federation, address)
            await driver.run()
        except OSError as error:
            raise RunFolderError(
                f"Cannot write to {folder.path}: {error.strerror}. "
                "No committed round is lost: mend that, and run the same command."
            ) from error
        finally:
            await server.stop(grace=0.2)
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
        settings.defense.name,
        settings.data.name,
        settings.model.encoder,
        devices.describe(federation.device),
        settings.run_dir,
    )
    if done >= settings.rounds:
        log.warning("This run has finished with round %d. To train, raise --rounds or give another --run-dir.", done)
    elif done:
        log.info("Resuming after round %d.", done)


class _Driver:
    def __init__(self, federation: Federation, service: Service, metrics: Metrics, worker: ThreadPoolExecutor) -> None:
        self._federation, self._service, self._metrics, self._worker = federation, service, metrics, worker
        self._stopping = False
        self._next_save = 0.0
        self._next_reminder = time.monotonic() + 1
        self._refresh_barred()

    def stop(self) -> None:
        """A commit that has begun is finished first."""
        self._stopping = True
        self._service.activity.set()

    async def run(self) -> None:
        federation, coordinator = self._federation, self._federation.coordinator
        was_finished = coordinator.phase is Phase.FINISHED
        while not self._stopping and coordinator.phase is not Phase.FINISHED:
            before, closed = coordinator.assignment, coordinator.tick()
            if coordinator.assignment != before:
                self._service.announce()
            if closed:
                federation.save_members()
                loop = asyncio.get_running_loop()
                record, model = await loop.run_in_executor(self._worker, federation.commit, closed)
                federation.advance(record, model)
                self._metrics.count(record)
                self._next_reminder = time.monotonic() + REMINDER_SECONDS
            else:
                self._remind()
                await self._pause()
        if coordinator.phase is Phase.FINISHED:
            await self._serve_final_model(to_anyone=was_finished)
            log.info("Finished after round %d. The model: %s", coordinator.committed, federation.folder.newest_model)
        else:
            log.info("Stopped in round %d. The same command resumes it.", coordinator.committed + 1)
        federation.save_members()

    async def _serve_final_model(self, to_anyone: bool) -> None:
        """Until every member has left. A finished run that is started again also waits for those who missed it."""
        self._service.announce()
        members, started, reminded = self._federation.members, time.monotonic(), False
        while not self._stopping and (waited := time.monotonic() - started) < FAREWELL_SECONDS:
            if not to_anyone and all(map(members.is_gone, members.known())):
                return
            if waited > 2 and not reminded:
                log.info("Serving the final model for up to %d minutes. Ctrl-C ends that.", FAREWELL_SECONDS // 60)
                reminded = True
            await self._pause()

    async def _pause(self) -> None:
        self._metrics.watch(self._federation.coordinator)
        await asyncio.sleep(0.01)  # A flood of calls must not turn into a flood of ticks.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._service.activity.wait(), TICK_SECONDS)
        self._service.activity.clear()
        self._refresh_barred()
        if time.monotonic() >= self._next_save:
            self._next_save = time.monotonic() + SAVE_SECONDS
            self._federation.save_members()

    def _refresh_barred(self) -> None:
        if self._federation.settings.tls:
            self._federation.members.barred = read_barred(self._federation.settings.tls)

    def _remind(self) -> None:
        if time.monotonic() >= self._next_reminder:
            self._next_reminder = time.monotonic() + REMINDER_SECONDS
            coordinator = self._federation.coordinator
            log.info("Round %d waits for %s.", coordinator.committed + 1, coordinator.waiting_for())
