"""The gRPC methods: a thin adapter from the wire to the federation. All of it runs on one event loop."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from concurrent.futures import Executor

import grpc
from grpc.aio import ServicerContext

from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.chunks import cut
from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.defenses.progress import Progress
from fssl_server.rounds.coordinator import Phase
from fssl_server.rounds.federation import Download, Federation
from fssl_server.storage.records import ClientHistory
from fssl_server.transport.callers import Gate
from fssl_server.transport.receiving import Receiver

log = logging.getLogger(__name__)

HEARTBEATS_BEFORE_ABSENT = 4
# Between two clients' tasks. A thousand downloads that start at once would hold up every other call.
TASK_GAP_SECONDS = 0.003


@contextlib.asynccontextmanager
async def _status_codes(context: ServicerContext) -> AsyncIterator[None]:
    """Left alone, gRPC would send an exception's text to the client."""
    try:
        yield
    except Refusal as refusal:
        await context.abort(grpc.StatusCode[refusal.cause.value], refusal.reason)
    except Exception:
        if not context.done():
            log.exception("A call failed.")
        await context.abort(grpc.StatusCode.INTERNAL, "the server failed to handle the call")


def _blob(download: Download) -> pb.Blob:
    return pb.Blob(size=len(download.file), sha256=download.sha256)


class Service:
    def __init__(self, federation: Federation, gate: Gate, checker: Executor) -> None:
        self._federation, self._gate = federation, gate
        self._coordinator = federation.coordinator
        self._receiver = Receiver(federation, checker)
        self._plan_json = federation.settings.plan.model_dump_json()
        self._heartbeat = federation.settings.absent_after / HEARTBEATS_BEFORE_ABSENT
        self._news, self._turn = asyncio.Event(), asyncio.Lock()
        self.activity = asyncio.Event()
        """Set when a call may have moved the round on."""
        self.defense: Progress | None = None
        """While it is at work."""

    def waiting_for(self) -> str:
        return f"the defense ({self.defense})" if self.defense else self._coordinator.waiting_for()

    def announce(self) -> None:
        """Has every waiting client look for a task."""
        self._news.set()
        self._news = asyncio.Event()

    async def GetPlan(self, request: pb.GetPlanRequest, context: ServicerContext) -> pb.GetPlanResponse:
        async with _status_codes(context):
            self._gate.holder(context)
            return pb.GetPlanResponse(plan_json=self._plan_json)

    async def Join(self, request: pb.JoinRequest, context: ServicerContext) -> pb.JoinResponse:
        async with _status_codes(context):
            caller = self._gate.caller(context)
            member = self._federation.members.join(caller.client, caller.token)
            self.activity.set()
            return pb.JoinResponse(seat=member.seat, heartbeat_seconds=self._heartbeat)

    async def WaitForTask(self, request: pb.WaitForTaskRequest, context: ServicerContext) -> pb.Task:
        async with _status_codes(context):
            with self._gate.member(context) as caller, contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._heartbeat):
                    while not self._task_for(caller.client):
                        await self._news.wait()
                async with self._turn:
                    await asyncio.sleep(TASK_GAP_SECONDS)
                if task := self._task_for(caller.client):  # The round may have closed meanwhile.
                    return task
            return pb.Task(kind=pb.Task.WAIT)

    async def Heartbeat(self, request: pb.HeartbeatRequest, context: ServicerContext) -> pb.HeartbeatResponse:
        async with _status_codes(context):
            with self._gate.member(context) as caller:
                # A restarted server is about to open the very round that the client is training for.
                gathering = self._coordinator.phase is Phase.GATHERING
                awaited = gathering or self._coordinator.has_task(caller.client)
                return pb.HeartbeatResponse(awaited_round=self._coordinator.committed + 1 if awaited else 0)

    async def DownloadModel(self, request: pb.DownloadModelRequest, context: ServicerContext) -> None:
        async with _status_codes(context):
            with self._gate.member(context) as caller:
                for data in cut(self._download(request.sha256).file, request.large_chunks):
                    if not await self._write(context, pb.Chunk(data=data), caller.client, request.sha256):
                        return  # The client finds the length short, if it is still there.
                    self._federation.members.hear_from(caller.client, caller.token)

    def _download(self, sha256: str) -> Download:
        model = self._federation.model
        for download in (model.shared, model.whole, self._federation.fixed):
            if download and download.sha256 == sha256:
                return download
        raise Refusal(Cause.NOT_AWAITED, "that is not the current model")

    async def _write(self, context: ServicerContext, chunk: pb.Chunk, client: str, sha256: str) -> bool:
        """On a slow link, a write waits for minutes until the window opens. It may, while the client is heard from."""
        writing = asyncio.ensure_future(context.write(chunk))
        try:
            while not (await asyncio.wait([writing], timeout=1))[0]:
                self._download(sha256)
                if self._federation.members.silence_of(client) > self._federation.settings.limits.stall_seconds:
                    return False
            return writing.exception() is None
        finally:
            writing.cancel()

    async def UploadModel(self, requests: object, context: ServicerContext) -> pb.UploadModelResponse:
        async with _status_codes(context):
            with self._gate.member(context, self._receiver.most_lanes) as caller:
                try:
                    await self._receiver.receive(caller, context)
                finally:
                    self.activity.set()
            return pb.UploadModelResponse()

    async def Leave(self, request: pb.LeaveRequest, context: ServicerContext) -> pb.LeaveResponse:
        async with _status_codes(context):
            caller = self._gate.caller(context)
            self._federation.members.leave(caller.client, caller.token)
            self.activity.set()
            return pb.LeaveResponse()

    async def GetStatus(self, request: pb.GetStatusRequest, context: ServicerContext) -> pb.Status:
        async with _status_codes(context):
            coordinator, last = self._coordinator, self._federation.last_record
            status = pb.Status(phase=coordinator.phase.name, round=self._round(), rounds=coordinator.last_round)
            if self._gate.is_operator(context, request.operator_token):
                status.operator, status.defense = True, self._federation.defense_name
                status.waiting_for = self.waiting_for()
                status.warning = (last and last.remark) or ""
                status.awaited.extend(coordinator.awaited())
                members, histories = self._federation.members, self._federation.histories
                for client in sorted(members.known()):
                    history = vars(histories.get(client) or ClientHistory())
                    status.clients.add(id=client, present=members.is_present(client), **history)
            return status

    def _round(self) -> int:
        return self._coordinator.committed + (self._coordinator.phase is not Phase.FINISHED)

    def _task_for(self, client: str) -> pb.Task | None:
        finished = self._coordinator.phase is Phase.FINISHED
        if not finished and not self._coordinator.has_task(client):
            return None
        model, fixed = self._federation.model, self._federation.fixed
        return pb.Task(
            kind=pb.Task.FINISHED if finished else pb.Task.TRAIN,
            round=self._round(),
            rounds=self._coordinator.last_round,
            model=_blob(model.whole if finished else model.shared),
            fixed=_blob(fixed) if fixed and not finished else None,
            federation=self._federation.id,
            plan_json=self._plan_json,
            clients=len(self._coordinator.round.selected) if self._coordinator.round else 0,
            lanes=self._receiver.most_lanes,
        )
