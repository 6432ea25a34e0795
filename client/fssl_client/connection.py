"""A client's link to the server. Calls ride out cut links and server restarts."""

import contextlib
import io
import logging
import math
import random
import secrets
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc
from grpc import StatusCode

from fssl_common.errors import LinkError
from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.channels import (
    CLIENT_HEADER,
    MAX_LANES,
    PATIENT_PING_MS,
    TOKEN_HEADER,
    UPLOAD_WINDOW,
    explain_failure,
    open_channel,
)
from fssl_common.wire.chunks import Tally, TransferError, cut, sha256
from fssl_common.wire.federation_pb2_grpc import FederationStub
from fssl_common.wire.tls import Credentials

log = logging.getLogger(__name__)

Result = TypeVar("Result")

CALL_SECONDS = 30
SLOWEST_BYTES_PER_SECOND = 20_000
FAST_BYTES_PER_SECOND = 2_000_000
# A download's mean speed includes its slow start.
LINK_HEADROOM = 3
MAX_MODEL_BYTES = 4 << 30
MAX_PAUSE_SECONDS = 5
REMINDER_SECONDS = 30
TAKEN_ID_SECONDS = 60
# gRPC reports a link that is cut in the middle of a call as CANCELLED, INTERNAL or UNKNOWN too.
_PASSING = {
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.ABORTED,
    StatusCode.DATA_LOSS,
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.CANCELLED,
    StatusCode.INTERNAL,
    StatusCode.UNKNOWN,
}


class TaskOver(LinkError):
    """The round has moved on without this client."""


class Refused(LinkError):
    """The server found the request malformed."""


class Connection:
    def __init__(
        self,
        address: str,
        client: str,
        credentials: Credentials | None = None,
        give_up_after: float | None = None,
    ) -> None:
        self._address, self._credentials, self._give_up_after = address, credentials, give_up_after
        self._channel = open_channel(address, credentials)
        self._stub = FederationStub(self._channel)
        self._identity = ((CLIENT_HEADER, client), (TOKEN_HEADER, secrets.token_hex(16)))
        self.heartbeat_seconds = 5.0
        self._most_lanes = 1
        self._round_trip = float(CALL_SECONDS)
        self._speed = 0.0
        """In bytes a second, of the last download. It is 0 after a transfer that failed."""

    def plan(self) -> str:
        return self._persist(lambda: str(self._stub.GetPlan(pb.GetPlanRequest(), timeout=CALL_SECONDS).plan_json))

    def join(self) -> int:
        """Returns the client's seat."""
        answer = self._persist(lambda: self._stub.Join(pb.JoinRequest(), CALL_SECONDS, self._identity))
        self.heartbeat()  # On the open connection, it measures the round trip.
        self.heartbeat_seconds = min(max(answer.heartbeat_seconds, 0.05), 3600)
        return int(answer.seat)

    def next_task(self) -> pb.Task:
        def ask() -> pb.Task:
            timeout = self.heartbeat_seconds + CALL_SECONDS
            task: pb.Task = self._stub.WaitForTask(pb.WaitForTaskRequest(), timeout, self._identity)
            return task

        while (task := self._persist(ask)).kind == pb.Task.WAIT:
            pass
        self._most_lanes = min(task.lanes, MAX_LANES)
        return task

    def heartbeat(self) -> int | None:
        """The round in which an upload is still wanted, 0 for none, or None if the server did not answer."""
        with contextlib.suppress(grpc.RpcError):
            started = time.monotonic()
            # The answer may wait behind a download on a slow link, and the next beat must not wait for it.
            answer = self._stub.Heartbeat(pb.HeartbeatRequest(), max(self.heartbeat_seconds, 2), self._identity)
            self._round_trip = min(self._round_trip, time.monotonic() - started)
            return int(answer.awaited_round)
        return None

    def download(self, model: pb.Blob) -> bytes:
        if model.size > MAX_MODEL_BYTES:
            raise LinkError(f"The server offers a model of {model.size} bytes; the limit is {MAX_MODEL_BYTES}.")

        def fetch() -> bytes:
            tally, started = Tally(model.size, model.sha256), time.monotonic()
            request = pb.DownloadModelRequest(sha256=model.sha256, large_chunks=self._speed > FAST_BYTES_PER_SECOND)
            self._speed, content = 0, io.BytesIO()
            with self._for_a_transfer() as stub:
                chunks = stub.DownloadModel(request, _time_for(model.size), self._identity)
                content.writelines(tally.add(chunk.data) for chunk in chunks)
            tally.finish()
            self._speed = model.size / max(time.monotonic() - started, 1e-3)
            return content.getvalue()

        return self._persist(fetch)

    def upload(self, round_number: int, content: bytes, samples: int, loss: float | None = None) -> None:
        blob = pb.Blob(size=len(content), sha256=sha256(content))

        def messages(large: bool, lane: int, lanes: int) -> Iterator[pb.UploadModelRequest]:
            yield pb.UploadModelRequest(
                header=pb.UploadHeader(
                    round=round_number, model=blob, samples=samples, loss=loss, lane=lane, lanes=lanes
                )
            )
            yield from (pb.UploadModelRequest(data=chunk) for chunk in cut(content, large, lane, lanes))

        def send() -> None:
            speed, self._speed = self._speed, 0  # The way up may be far slower, so a second try is cautious.
            under_way = min(LINK_HEADROOM * speed * self._round_trip, blob.size)
            lanes = max(1, min(math.ceil(under_way / UPLOAD_WINDOW), self._most_lanes))
            # Where the window is the limit, chunks that fill it would make the lanes wait for each other.
            large = speed > FAST_BYTES_PER_SECOND and under_way < UPLOAD_WINDOW
            streams = [messages(large, lane, lanes) for lane in range(lanes)]
            with contextlib.ExitStack() as stack:
                uploads = [stack.enter_context(self._for_a_transfer()).UploadModel for _ in streams]
                pairs = zip(uploads, streams, strict=True)
                for call in [upload.future(stream, _time_for(blob.size), self._identity) for upload, stream in pairs]:
                    call.result()
            self._speed = speed

        self._persist(send)

    def close(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            self._stub.Leave(pb.LeaveRequest(), 2, self._identity)
        self._channel.close()

    @contextlib.contextmanager
    def _for_a_transfer(self) -> Iterator[FederationStub]:
        """A connection with a window of its own, where heartbeats do not queue behind it and pings may take long."""
        with open_channel(self._address, self._credentials, PATIENT_PING_MS) as channel:
            yield FederationStub(channel)

    def _persist(self, call: Callable[[], Result]) -> Result:
        started, pause, next_reminder = time.monotonic(), 0.1, 0.0
        while True:
            try:
                return call()
            except TransferError as error:
                obstacle = str(error)
            except grpc.RpcError as error:
                obstacle = self._passing_obstacle(error, time.monotonic() - started)
            waited = time.monotonic() - started
            if self._give_up_after and waited > self._give_up_after:
                raise LinkError(f"Gave up on {self._address} after {waited:.0f} seconds: {obstacle}.")
            if waited >= next_reminder:
                log.info("Waiting for the server at %s: %s.", self._address, obstacle)
                next_reminder = waited + REMINDER_SECONDS
            time.sleep(pause * random.uniform(0.5, 1))  # Spread out, so that a restart meets no stampede.
            pause = min(2 * pause, MAX_PAUSE_SECONDS, self.heartbeat_seconds)

    def _passing_obstacle(self, error: grpc.RpcError, waited: float) -> str:
        """Describes a failure that is worth another try, and raises the others."""
        code, details = error.code(), error.details() or ""
        if code in _PASSING:
            return explain_failure(error, self._address, self._credentials)
        if code is StatusCode.UNAUTHENTICATED:
            self.join()
            return "it had forgotten this client"
        if code is StatusCode.ALREADY_EXISTS and waited < TAKEN_ID_SECONDS:
            return f"{details}; if that one has crashed, the id is free in a moment"
        if code is StatusCode.FAILED_PRECONDITION:
            raise TaskOver(details)
        if code is StatusCode.INVALID_ARGUMENT:
            raise Refused(details)
        if code is StatusCode.UNIMPLEMENTED:
            raise LinkError(f"{self._address} speaks gRPC, but is no fssl server.")
        raise LinkError(f"The server at {self._address} will not have this client: {details}.")


def _time_for(size: int) -> float:
    """Generous: the server's stall timer and the keepalive pings find a dead link much sooner."""
    return 600 + size / SLOWEST_BYTES_PER_SECOND
