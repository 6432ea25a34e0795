"""Reading an upload from its gRPC stream into the intake."""

import asyncio
from concurrent.futures import Executor
from pathlib import Path

from grpc.aio import EOF, ServicerContext

from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.chunks import Tally, TransferError
from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.rounds.federation import Federation
from fssl_server.rounds.intake import Claim
from fssl_server.transport.callers import Caller


class Receiver:
    def __init__(self, federation: Federation, checker: Executor) -> None:
        self._federation, self._checker = federation, checker
        self._uploading: set[str] = set()

    async def receive(self, caller: Caller, context: ServicerContext) -> None:
        """Returns once the upload is admitted, or raises a Refusal."""
        if caller.client in self._uploading:
            raise Refusal(Cause.BUSY, "this client has another upload in flight")
        self._uploading.add(caller.client)
        # gRPC cancels the call when its client hangs up. The check would go on unseen, and a client
        # could queue them without end; shielded, it keeps that client's one slot until it is over.
        work = asyncio.create_task(self._take(caller, context))
        work.add_done_callback(lambda _: self._uploading.discard(caller.client))
        if refusal := await asyncio.shield(work):
            raise refusal

    async def _take(self, caller: Caller, context: ServicerContext) -> Refusal | None:
        coordinator, intake = self._federation.coordinator, self._federation.intake
        try:
            claim = await self._claim(caller, context)
            if not coordinator.is_repeat(claim.client, claim.round, claim.sha256):
                with intake.spool(claim) as path:
                    await self._spool(caller, context, claim, path)
                    loop = asyncio.get_running_loop()
                    coordinator.admit(claim.round, await loop.run_in_executor(self._checker, intake.check, claim, path))
        except Refusal as refusal:
            return refusal
        return None

    async def _claim(self, caller: Caller, context: ServicerContext) -> Claim:
        try:
            first = await self._next_message(caller, context)
            if first is None or not first.HasField("header"):
                raise Refusal(Cause.MALFORMED, "an upload starts with its header")
        except Refusal as refusal:
            self._federation.coordinator.refuse(caller.client, 0, refusal)
            raise
        header = first.header
        loss = header.loss if header.HasField("loss") else None
        return Claim(caller.client, header.round, header.model.size, header.model.sha256, header.samples, loss)

    async def _spool(self, caller: Caller, context: ServicerContext, claim: Claim, path: Path) -> None:
        tally = Tally(claim.size, claim.sha256)
        try:
            with path.open("xb") as file:
                while chunk := await self._next_chunk(caller, context):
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
        patience = self._federation.settings.limits.stall_seconds
        try:
            message = await asyncio.wait_for(context.read(), patience)
        except TimeoutError:
            raise Refusal(Cause.STALLED, f"the upload sent nothing for {patience:g} seconds") from None
        except Exception as error:  # A cut link, or bytes that are no message.
            raise Refusal(Cause.DAMAGED, "the upload's stream broke") from error
        self._federation.members.hear_from(caller.client, caller.token)
        return None if message is EOF else message
