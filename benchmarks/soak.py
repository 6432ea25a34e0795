"""Many light clients against one real server: do status calls stay prompt, and does memory stay flat?

    python benchmarks/soak.py [--clients 200] [--per-round 200] [--rounds 200]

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("clients", "per-round", "rounds"):
        parser.add_argument(f"--{name}", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch))
        command = [
            *(sys.executable, "-m", "fssl_server", "--listen=127.0.0.1:0", f"--run-dir={scratch}", "--defense=fedavg"),
            *(f"--rounds={options.rounds}", f"--min-clients={options.clients}", "--inspection-data=noise"),
            *(f"--set=clients_per_round={options.per_round}", "--set=threads=1"),
        ]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                latencies, memory = watch(server, folder, options.clients)
            finally:
                server.terminate()
        records = folder.records()
    assert len(records) == options.rounds and all(len(r.verdicts) == options.per_round for r in records)
    latencies.sort()
    print(f"{len(records)} rounds of {options.per_round} uploads, from {options.clients} clients")
    print(f"abandoned uploads: {sum(refusal.count for record in records for refusal in record.refusals)}")
    print(f"a round: median {statistics.median(record.seconds for record in records):.2f} s")
    median, tail, most = (1000 * latencies[int(share * (len(latencies) - 1))] for share in (0.5, 0.99, 1))
    print(f"{len(latencies)} status calls: median {median:.0f} ms, 99% {tail:.0f} ms, most {most:.0f} ms")
    fifths = [memory[part * len(memory) // 5 : (part + 1) * len(memory) // 5] for part in range(5)]
    print(
        "the server's own memory, median of each fifth of the run, MB:", *(round(statistics.median(f)) for f in fifths)
    )


def watch(server, folder, clients):
    while not folder.address.exists():
        assert server.poll() is None, "the server did not start"
        time.sleep(0.1)
    address, context = folder.address.read_text(), multiprocessing.get_context("spawn")
    for first in range(PROCESSES):
        context.Process(target=light_clients, args=(address, range(first, clients, PROCESSES)), daemon=True).start()
    stub = FederationStub(open_channel(address, None))
    request = pb.GetStatusRequest(operator_token=(folder.path / OPERATOR_TOKEN).read_text())
    latencies, memory, phase = [], [], None
    while phase != pb.Status.FINISHED:
        time.sleep(0.1)
        started = time.perf_counter()
        phase = stub.GetStatus(request, timeout=60).phase
        latencies.append(time.perf_counter() - started)
        used = psutil.Process(server.pid).memory_info()
        memory.append((used.rss - used.shared) / 1e6)  # Without mapped files.
    return latencies, memory


if __name__ == "__main__":
    main()
