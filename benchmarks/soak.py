"""Many light clients against one real server: do status calls stay prompt, and does memory stay flat?

    python -m benchmarks.soak [--clients 200] [--per-round 200] [--rounds 200]

A light client uploads the model that it downloaded. Every tenth first abandons an upload halfway.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil

from benchmarks.measuring import Row, processes
from fssl_client.connection import Connection
from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.channels import open_channel
from fssl_common.wire.federation_pb2_grpc import FederationStub
from fssl_server.storage.run_folder import OPERATOR_TOKEN, RunFolder

PROCESSES = 4


def light_client(address, number):
    connection = Connection(address, f"light-{number}")
    connection.join()
    while (task := connection.next_task()).kind == pb.Task.TRAIN:
        model = connection.download(task.model)
        if number % 10 == 0:
            header = pb.UploadModelRequest(header=pb.UploadHeader(round=task.round, model=task.model, samples=1))
            half = pb.UploadModelRequest(data=model[: len(model) // 2])
            with contextlib.suppress(grpc.RpcError):
                connection._stub.UploadModel(iter([header, half]), 60, connection._identity)
        connection.upload(task.round, model, 1)
    connection.close()


def light_clients(address, numbers):
    with ThreadPoolExecutor(len(numbers)) as pool:
        list(pool.map(lambda number: light_client(address, number), numbers))


class Soak:
    """What one run shows of the server."""

    def __init__(self, clients, per_round, rounds, folder):
        self.latencies, self.memory, self._processor = [], [], {}
        command = [
            *(sys.executable, "-m", "fssl_server", "--listen=127.0.0.1:0", f"--run-dir={folder}", "--defense=fedavg"),
            *(f"--rounds={rounds}", f"--min-clients={clients}", "--inspection-data=noise"),
            *(f"--set=clients_per_round={per_round}", "--set=threads=1"),
        ]
        with processes() as start:
            self._watch(start(*command, stderr=subprocess.DEVNULL), RunFolder(folder), clients)
        self.records = RunFolder(folder).records()
        assert len(self.records) == rounds and all(len(record.verdicts) == per_round for record in self.records)
        self.processor_a_round = (self._processor[rounds] - self._processor[0]) / rounds

    def _watch(self, server, folder, clients):
        while not folder.address.exists():
            assert server.poll() is None, "the server did not start"
            time.sleep(0.1)
        address, context = folder.address.read_text(), multiprocessing.get_context("spawn")
        for first in range(PROCESSES):
            numbers = range(first, clients, PROCESSES)
            context.Process(target=light_clients, args=(address, numbers), daemon=True).start()
        stub, process = FederationStub(open_channel(address, None)), psutil.Process(server.pid)
        request, finished = pb.GetStatusRequest(operator_token=(folder.path / OPERATOR_TOKEN).read_text()), False
        while not finished:
            time.sleep(0.1)
            started = time.perf_counter()
            status = stub.GetStatus(request, timeout=60)
            self.latencies.append(time.perf_counter() - started)
            used, finished = process.memory_info(), status.phase == pb.Status.FINISHED
            self.memory.append((used.rss - used.shared) / 1e6)  # Without mapped files.
            if status.phase != pb.Status.GATHERING:
                self._processor.setdefault(status.round - 1 + finished, sum(process.cpu_times()[:2]))


def crowd(setup):
    few, many = (Soak(count, count, setup.repeats, setup.folder / str(count)) for count in (100, 1000))
    work = "the server's processor time for 1,000 light clients"
    yield Row(work, many.processor_a_round, "for 100", few.processor_a_round, at_most=10)
    yield Row("the slowest status call meanwhile", max(many.latencies), "a quarter second", 0.25, at_most=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("clients", "per-round", "rounds"):
        parser.add_argument(f"--{name}", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        soak = Soak(options.clients, options.per_round, options.rounds, Path(scratch))
    records, latencies, memory = soak.records, sorted(soak.latencies), soak.memory
    print(f"{len(records)} rounds of {options.per_round} uploads, from {options.clients} clients")
    print(f"abandoned uploads: {sum(refusal.count for record in records for refusal in record.refusals)}")
    print(f"a round: median {statistics.median(record.seconds for record in records):.2f} s")
    print(f"the server's processor time in it: mean {soak.processor_a_round:.2f} s")
    median, tail, most = (1000 * latencies[int(share * (len(latencies) - 1))] for share in (0.5, 0.99, 1))
    print(f"{len(latencies)} status calls: median {median:.0f} ms, 99% {tail:.0f} ms, most {most:.0f} ms")
    fifths = [memory[part * len(memory) // 5 : (part + 1) * len(memory) // 5] for part in range(5)]
    print(
        "the server's own memory, median of each fifth of the run, MB:", *(round(statistics.median(f)) for f in fifths)
    )


if __name__ == "__main__":
    main()
