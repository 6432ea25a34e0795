"""Prometheus metrics. They are totals: no client's id is a label."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Summary, start_http_server

from fssl_common.errors import SettingsError
from fssl_common.wire.addresses import split_address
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
        self._accuracy.set(float("nan"))

    def serve(self, address: str) -> None:
        host, port = split_address(address)
        try:
            start_http_server(port, host, self._registry)
        except OSError as error:
            raise SettingsError(f"Cannot serve metrics on {address}: {error.strerror}.") from error

    def watch(self, coordinator: Coordinator) -> None:
        self._committed.set(coordinator.committed)
        self._present.set(len(coordinator.members.present()))
        self._awaited.set(len(coordinator.awaited()))

    def count(self, record: RoundRecord) -> None:
        accepted = sum(verdict.accepted for verdict in record.verdicts)
        self._uploads.labels("accepted").inc(accepted)
        self._uploads.labels("rejected").inc(len(record.verdicts) - accepted)
        self._uploads.labels("refused").inc(sum(refusal.count for refusal in record.refusals))
        self._uploads.labels("missing").inc(len(record.missing))
        self._round_time.observe(record.seconds)
        self._defense_time.observe(record.aggregation_seconds)
        if record.accuracy is not None:
            self._accuracy.set(record.accuracy)
