"""One upload's way from a stream, through a spool file and admission, to the coordinator."""

import asyncio
import logging
from concurrent.futures import Executor
from pathlib import Path

from grpc.aio import EOF, ServicerContext

from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.chunks import Tally, TransferError
from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.rounds.federation import Federation
from fssl_server.transport.callers import Caller

log = logging.getLogger(__name__)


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
        federation, client, number = self._federation, caller.client, 0
        path = federation.spool_path()
        try:
            first = await self._next_message(caller, context)
            if first is None or not first.HasField("header"):
                raise Refusal(Cause.MALFORMED, "an upload starts with its header")
            number, blob, samples = first.header.round, first.header.model, first.header.samples
            if federation.coordinator.is_repeat(client, number, blob.sha256):
                return None
            federation.coordinator.expect(client, number)
            federation.admission.check_claims(blob.size, samples)
            await self._spool(caller, context, blob, path)
            loop = asyncio.get_running_loop()
            admitted = await loop.run_in_executor(self._checker, federation.check, client, path, blob.sha256, samples)
            federation.coordinator.admit(number, admitted)
            return None
        except OSError as error:
            log.error("An upload from %s could not be stored in %s: %s.", client, path.parent, error.strerror)
            refusal = Refusal(Cause.UNAVAILABLE, "the server could not store the upload")
        except Refusal as error:
            # A fresh one, since the old one's traceback holds the mapped file.
            refusal = Refusal(error.cause, error.reason)
        path.unlink(missing_ok=True)
        federation.coordinator.refuse(client, number, refusal)
        return refusal

    async def _spool(self, caller: Caller, context: ServicerContext, blob: pb.Blob, path: Path) -> None:
        tally = Tally(blob.size, blob.sha256)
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
