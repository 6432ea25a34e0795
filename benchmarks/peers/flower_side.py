"""Flower's part in the benchmarks. It runs in Flower's own environment, and prints its times as JSON."""

import json
import sys
import time

import flwr
import numpy as np
from flwr.server.strategy import FedAvg, aggregate


def arrays(path):
    with np.load(path) as archive:
        return list(archive.values())


def server(address, model, clients, rounds):
    ends, count = [], int(clients)

    class Timed(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            assert len(results) == count and not failures
            outcome = super().aggregate_fit(server_round, results, failures)
            ends.append(time.time())
            return outcome

    first = flwr.common.ndarrays_to_parameters(arrays(model))
    strategy = Timed(fraction_evaluate=0, min_fit_clients=count, min_available_clients=count, initial_parameters=first)
    flwr.server.start_server(server_address=address, config=flwr.server.ServerConfig(int(rounds)), strategy=strategy)
    print(json.dumps(ends))


def client(address):
    class Echo(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            return parameters, 1, {}

    flwr.client.start_client(server_address=address, client=Echo().to_client())


def rules(*uploads):
    """For each line of input, a rule's name and where to save its result."""
    results = [(arrays(path), 1) for path in uploads]
    by_name = {
        "krum": lambda: aggregate.aggregate_krum(results, num_malicious=3, to_keep=0),
        "median": lambda: aggregate.aggregate_median(results),
        "trimmed-mean": lambda: aggregate.aggregate_trimmed_avg(results, 0.2),
    }
    for name, out in map(json.loads, sys.stdin):
        started = time.perf_counter()
        combined = by_name[name]()
        elapsed = time.perf_counter() - started
        np.savez(out, *combined)
        print(elapsed, flush=True)


if __name__ == "__main__":
    {"server": server, "client": client, "rules": rules}[sys.argv[1]](*sys.argv[2:])
