"""A ResNet-18's way over a long link, which a relay on loopback stands in for."""

import statistics
import sys

from benchmarks.measuring import Row, processes, seconds
from benchmarks.rounds import RESNET, SILENT, free_address, server_flags, wait_for
from fssl_client.connection import Connection
from tests.support.relays import relay

ROUND_TRIP = 0.1


def long_link(setup):
    """The upload's time includes its admission."""
    address = free_address()
    with processes() as start, relay(address, round_trip=ROUND_TRIP) as (far, _):
        flags = server_flags(setup.folder / "run", address, "fedavg", 1, setup.repeats, RESNET)
        wait_for(start(sys.executable, "-m", "fssl_server", *flags, **SILENT), address)
        connection = Connection(far, "far")
        connection.join()
        times = [transfers(connection) for _ in range(setup.repeats)]
        connection.close()
    down, up = map(statistics.median, zip(*times, strict=True))
    yield Row("an upload with a round trip of 100 ms", up, "the download", down, at_most=1.5)


def transfers(connection):
    task, models = connection.next_task(), []
    down = seconds(lambda: models.append(connection.download(task.model)))
    return down, seconds(lambda: connection.upload(task.round, models[0], 1))
