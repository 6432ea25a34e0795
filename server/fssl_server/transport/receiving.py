"""Reading an upload from its gRPC streams into the intake."""

import asyncio
import contextlib
import itertools
from concurrent.futures import Executor
from pathlib import Path

from grpc.aio import EOF, ServicerContext

from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.channels import MAX_LANES
from fssl_common.wire.chunks import Tally, TransferError
from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.rounds.federation import Federation
from fssl_server.rounds.intake import Claim
from fssl_server.transport.callers import Caller

# Each lane has a window in the server's memory. A round's clients share this many, and each has at least one.
LANES_IN_A_ROUND = 256


class _Lanes:
    """The calls that carry one upload."""

    work: asyncio.Task[Refusal | None]

    def __init__(self, claim: Claim, count: int) -> None:
        self.claim, self.count, self.complete = claim, count, asyncio.Event()
        self.calls: dict[int, ServicerContext] = {}


class Receiver:
    def __init__(self, federation: Federation, checker: Executor) -> None:
        self._federation, self._checker = federation, checker
        self._patience = federation.settings.limits.stall_seconds
        self._uploading: dict[str, _Lanes] = {}

    @property
    def most_lanes(self) -> int:
        round = self._federation.coordinator.round
        return max(1, min(MAX_LANES, LANES_IN_A_ROUND // len(round.selected))) if round else MAX_LANES

    async def receive(self, caller: Caller, context: ServicerContext) -> None:
        """Returns once the upload is admitted, or raises a Refusal."""
        header = await self._header(caller, context)
        loss = header.loss if header.HasField("loss") else None
        claim = Claim(caller.client, header.round, header.model.size, header.model.sha256, header.samples, loss)
        if not (lanes := self._uploading.get(caller.client)):
            lanes = self._uploading[caller.client] = _Lanes(claim, header.lanes or 1)
            # gRPC cancels the call when its client hangs up. The check would go on unseen, and a client
            # could queue them without end; shielded, it keeps that client's one slot until it is over.
            lanes.work = asyncio.create_task(self._take(caller, lanes))
            lanes.work.add_done_callback(lambda _: self._uploading.pop(caller.client))
        if header.lane in lanes.calls or (claim.sha256, header.lanes or 1) != (lanes.claim.sha256, lanes.count):
            raise Refusal(Cause.BUSY, "this client has another upload in flight")
        lanes.calls[header.lane] = context
        if len(lanes.calls) == lanes.count:
            lanes.complete.set()
        else:  # A lane that is cut before the last one has come must not keep the slot.
            context.add_done_callback(lambda _: lanes.complete.set())
        if refusal := await asyncio.shield(lanes.work):
            raise refusal

    async def _header(self, caller: Caller, context: ServicerContext) -> pb.UploadHeader:
        try:
            first = await self._next_message(caller, context)
            if first is None or not first.HasField("header"):
                raise Refusal(Cause.MALFORMED, "an upload starts with its header")
            if not first.header.lane < (first.header.lanes or 1) <= self.most_lanes:
                # Not malformed: the task may be of an earlier round, which allowed more.
                raise Refusal(Cause.BUSY, f"an upload has up to {self.most_lanes} lanes, counted from 0")
        except Refusal as refusal:
            self._federation.coordinator.refuse(caller.client, 0, refusal)
            raise
        return first.header

    async def _take(self, caller: Caller, lanes: _Lanes) -> Refusal | None:
        coordinator, intake, claim = self._federation.coordinator, self._federation.intake, lanes.claim
        # Nothing is decided sooner, or a late lane would count as another attempt.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(lanes.complete.wait(), self._patience)
        try:
            if not coordinator.is_repeat(claim.client, claim.round, claim.sha256):
                with intake.spool(claim) as path:
                    await self._spool(caller, lanes, path)
                    loop = asyncio.get_running_loop()
                    coordinator.admit(claim.round, await loop.run_in_executor(self._checker, intake.check, claim, path))
        except Refusal as refusal:
            return refusal
        return None

    async def _spool(self, caller: Caller, lanes: _Lanes, path: Path) -> None:
        if len(lanes.calls) < lanes.count:
            raise Refusal(Cause.DAMAGED, f"only {len(lanes.calls)} of the upload's {lanes.count} lanes came")
        tally = Tally(lanes.claim.size, lanes.claim.sha256)
        turns = itertools.cycle(lanes.calls[lane] for lane in range(lanes.count))
        try:
            with path.open("xb") as file:
                while chunk := await self._next_chunk(caller, next(turns)):
                    await asyncio.to_thread(lambda data: file.write(tally.add(data)), chunk)
                    del chunk  # Every upload in flight would hold one while it waits.
            tally.finish()
        except TransferError as error:
            raise Refusal(Cause.DAMAGED, str(error)) from error

    async def _next_chunk(self, caller: Caller, context: ServicerContext) -> bytes | None:
        if (message := await self._next_message(caller, context)) is None:
            return None
        if not (data := message.data):
            raise Refusal(Cause.MALFORMED, "only chunks with data may follow the header")
        return data

    async def _next_message(self, caller: Caller, context: ServicerContext) -> pb.UploadModelRequest | None:
        try:
            async with asyncio.timeout(self._patience):
                message = await context.read()
        except TimeoutError:
            raise Refusal(Cause.STALLED, f"the upload sent nothing for {self._patience:g} seconds") from None
        except Exception as error:  # A cut link, or bytes that are no message.
            raise Refusal(Cause.DAMAGED, "the upload's stream broke") from error
        self._federation.members.hear_from(caller.client, caller.token)
        return None if message is EOF else message
