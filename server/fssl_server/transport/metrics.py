"""Prometheus metrics. They are totals: no client's id is a label."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Summary, start_http_server

from fssl_common.errors import SettingsError
from fssl_common.wire.addresses import split_address
from fssl_server.defenses.progress import Progress
from fssl_server.rounds.coordinator import Coordinator
from fssl_server.storage.records import RoundRecord


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._committed = Gauge("fssl_committed_round", "The newest committed round", registry=registry)
        self._present = Gauge("fssl_clients_present", "Clients heard from lately", registry=registry)
        self._awaited = Gauge("fssl_clients_awaited", "Selected clients yet to answer", registry=registry)
        self._accuracy = Gauge("fssl_accuracy", "The monitor's accuracy, or NaN", registry=registry)
        self._uploads = Counter("fssl_uploads", "Uploads by what became of them", ["outcome"], registry=registry)
        self._round_time = Summary("fssl_round_seconds", "From a round's start to its commit", registry=registry)
        self._defense_time = Summary("fssl_aggregation_seconds", "The defense's part of it", registry=registry)
        self._defending = Gauge("fssl_defense_running_seconds", "Of the defense at work now, or 0", registry=registry)
        self._defended = Gauge("fssl_defense_step_progress", "The share of its step that is done", registry=registry)
        self._health = Gauge("fssl_health", "Of the newest model, without labels", ["measure"], registry=registry)
        self._accuracy.set(float("nan"))

    @contextmanager
    def served(self, address: str | None) -> Iterator[None]:
        if address is None:
            yield
            return
        host, port = split_address(address)
        try:
            server, _ = start_http_server(port, host, self._registry)
        except OSError as error:
            raise SettingsError(f"Cannot serve metrics on {address}: {error.strerror}.") from error
        with server:
            try:
                yield
            finally:
                server.shutdown()

    def watch(self, coordinator: Coordinator, defense: Progress | None) -> None:
        self._committed.set(coordinator.committed)
        self._present.set(len(coordinator.members.present()))
        self._awaited.set(len(coordinator.awaited()))
        _, done, total = defense.step if defense else ("", 0, 0)
        self._defending.set(time.monotonic() - defense.started if defense else 0)
        self._defended.set(done / max(1, total))

    def count(self, record: RoundRecord) -> None:
        accepted = sum(verdict.accepted for verdict in record.verdicts)
        self._uploads.labels("accepted").inc(accepted)
        self._uploads.labels("rejected").inc(len(record.verdicts) - accepted)
        self._uploads.labels("refused").inc(sum(refusal.count for refusal in record.refusals))
        self._uploads.labels("missing").inc(len(record.missing))
        self._round_time.observe(record.seconds)
        self._defense_time.observe(record.aggregation_seconds)
        for name, value in record.health or ():
            self._health.labels(name).set(bool(value) if name == "warning" else value or 0)
        if record.accuracy is not None:
            self._accuracy.set(record.accuracy)
