"""The server's main loop. It keeps listening, to clients, the operator and signals, while the defense works."""

import asyncio
import contextlib
import logging
import threading
import time
from concurrent.futures import Executor

from fssl_common.wire.tls import read_barred
from fssl_server.defenses.progress import Abandoned, Progress
from fssl_server.rounds.coordinator import OpenRound, Phase
from fssl_server.rounds.federation import Federation
from fssl_server.transport.metrics import Metrics
from fssl_server.transport.service import Service

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
TICK_GAP_PER_CLIENT = 1e-4
SAVE_SECONDS = 1
REMINDER_SECONDS = 30
FAREWELL_SECONDS = 300


class Driver:
    def __init__(
        self, federation: Federation, service: Service, metrics: Metrics, worker: Executor, stop: threading.Event
    ) -> None:
        self._federation, self._service, self._metrics, self._worker = federation, service, metrics, worker
        self._coordinator, self._stop = federation.coordinator, stop
        self._next_save = 0.0
        self._next_reminder = time.monotonic() + 1
        self._refresh_barred()

    async def run(self) -> None:
        federation, coordinator = self._federation, self._coordinator
        was_finished = coordinator.phase is Phase.FINISHED
        while not self._stop.is_set() and coordinator.phase is not Phase.FINISHED:
            federation.intake.check_working()
            before, closed = coordinator.assignment, coordinator.tick()
            if coordinator.assignment != before:
                self._service.announce()
            if closed:
                await self._finish(closed)
            else:
                self._remind()
                await self._pause()
        if coordinator.phase is Phase.FINISHED:
            await self._serve_final_model(to_anyone=was_finished)
            federation.save_members()
            federation.folder.check_progress()
            log.info("Finished after round %d. The model: %s", coordinator.committed, federation.folder.newest_model)
        else:
            federation.save_members()
            log.info("Stopped in round %d. The same command resumes it.", coordinator.committed + 1)

    async def _finish(self, round: OpenRound) -> None:
        """A stop abandons the defense, since the round can run again. It waits for a commit that has begun."""
        federation, loop = self._federation, asyncio.get_running_loop()
        federation.save_members()
        self._next_reminder = time.monotonic() + REMINDER_SECONDS
        self._service.defense = progress = Progress()
        work = loop.run_in_executor(self._worker, federation.conclude, round, progress)
        work.add_done_callback(lambda _: self._service.activity.set())
        try:
            while not work.done() and not self._stop.is_set():
                self._remind()
                await self._pause()
                progress.abandoned = not self._coordinator.members.barred.isdisjoint(round.admitted)
        finally:
            self._service.defense, progress.abandoned = None, True
            work.cancel()
        if work.cancelled():
            return
        if isinstance(work.exception(), Abandoned) or not self._coordinator.members.barred.isdisjoint(round.admitted):
            federation.forget_open_round()
            self._coordinator.reopen()
            return
        await loop.run_in_executor(self._worker, federation.commit, round, work.result())
        self._metrics.count(work.result().record)
        federation.advance(work.result())
        self._next_reminder = time.monotonic() + REMINDER_SECONDS

    async def _serve_final_model(self, to_anyone: bool) -> None:
        """Until every member has left. A finished run that is started again also waits for those who missed it."""
        self._service.announce()
        members, started, reminded = self._federation.members, time.monotonic(), False
        while not self._stop.is_set() and (waited := time.monotonic() - started) < FAREWELL_SECONDS:
            if not to_anyone and all(map(members.is_gone, members.known())):
                return
            if waited > 2 and not reminded:
                log.info("Serving the final model for up to %d minutes. Ctrl-C ends that.", FAREWELL_SECONDS // 60)
                reminded = True
            await self._pause()

    async def _pause(self) -> None:
        self._metrics.watch(self._coordinator, self._service.defense)
        # A flood of calls must not turn into a flood of ticks, each of which looks at every client.
        await asyncio.sleep(max(0.01, len(self._coordinator.members.known()) * TICK_GAP_PER_CLIENT))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._service.activity.wait(), TICK_SECONDS)
        self._service.activity.clear()
        # A flood of connections may have taken the last file descriptor. The next tick tries again.
        with contextlib.suppress(OSError):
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
            log.info("Round %d waits for %s.", self._coordinator.committed + 1, self._service.waiting_for())
