"""Whole rounds with no training, on ResNet-18, over loopback."""

import json
import shutil
import socket
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from benchmarks.measuring import FLOWER_SIDE, Peaks, Row, processes
from fssl_common.models.weights import read_weights
from fssl_common.settings.plan import ModelSettings
from fssl_server.settings import ServerSettings
from fssl_server.storage.run_folder import RunFolder
from fssl_server.storage.startup import first_model

CLIENTS = 10
PARTIES = (sys.executable, "-m", "benchmarks.parties")
SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@dataclass(frozen=True)
class Measured:
    seconds: float
    peaks: Peaks


def between(ends):
    """The first round, in which the processes start, is left out."""
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def wait_for(server, address):
    while True:
        assert server.poll() is None, f"{server.args} ended early"
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0:
                return
        time.sleep(0.1)


def server_flags(run_dir, address, defense, uploads, rounds):
    settings = {"model.encoder": "resnet18", "data.name": "private", "inspection.data": "noise", "keep_models": "none"}
    flags = ["--run-dir", run_dir, "--listen", address, "--rounds", rounds, "--min-clients", uploads]
    return [*flags, "--defense", defense, "--device", "cpu", *(f"--set={key}={v}" for key, v in settings.items())]


def ours(setup, defense, uploads, rounds, decode=False):
    """Returns the rounds' records and ends, and the server's peak memory. Ten processes hold all the clients."""
    folder, address = RunFolder(setup.folder / "run"), free_address()
    flags = server_flags(folder.path, address, defense, uploads, rounds)
    with processes() as start:
        server = start(sys.executable, "-m", "fssl_server", *flags, **SILENT)
        peaks = Peaks(server)
        wait_for(server, address)
        for first in range(CLIENTS):
            start(*PARTIES, "clients", address, decode, *(f"c{number}" for number in range(first, uploads, CLIENTS)))
        server.wait()  # With an error, since these clients change nothing.
    records = folder.records()
    assert len(records) == rounds and all(
        len(record.verdicts) == uploads and not record.model_kept for record in records
    )
    ends = [folder.model(record.round).stat().st_mtime for record in records]
    shutil.rmtree(folder.path)
    return records, ends, peaks


def theirs(server_command, client_command, address):
    with processes() as start:
        server = start(*server_command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        peaks = Peaks(server)
        wait_for(server, address)
        for _ in range(CLIENTS):
            start(*client_command, **SILENT)
        return Measured(between(json.loads(server.communicate()[0].splitlines()[-1])), peaks)


def against_flower(setup):
    model, arrays, rounds = setup.folder / "model.safetensors", setup.folder / "model.npz", 2 * setup.repeats
    model.write_bytes(first_model(ServerSettings(model=ModelSettings(encoder="resnet18"))))
    # Flower's in-place mean takes no integers, so its model goes without BatchNorm's counters.
    np.savez(arrays, *(tensor.numpy() for tensor in read_weights(model).values() if tensor.is_floating_point()))
    _, ends, peaks = ours(setup, "fedavg", CLIENTS, rounds, decode=True)
    side, address = (setup.flower, FLOWER_SIDE), free_address()
    flower = theirs([*side, "server", address, arrays, CLIENTS, rounds], [*side, "client", address], address)
    address = free_address()
    bare_server = [*PARTIES, "bare-server", address, model, CLIENTS, rounds]
    bare = theirs(bare_server, [*PARTIES, "bare-client", address, rounds], address)
    yield Row("a round", between(ends), "Flower", flower.seconds, at_most=0.33)
    yield Row("a round", between(ends), "bare gRPC with SHA-256", bare.seconds)
    yield Row("the server's peak memory", peaks.resident, "Flower", flower.peaks.resident, "MB", 0.25)


def with_more_uploads(setup):
    """A round's time here ends with its aggregate. The commit, which is the same for both, would flatter the ratio."""
    for defense in ("fedavg", "eminspector", "krum"):
        runs = [ours(setup, defense, uploads, setup.repeats) for uploads in (10 * CLIENTS, CLIENTS)]
        many, few = (Measured(statistics.median(r.seconds for r in records), peaks) for records, _, peaks in runs)
        yield Row(f"100 uploads, {defense}", many.seconds, "10 uploads", few.seconds, at_most=11)
        yield Row(
            "its memory, without mapped files", many.peaks.anonymous, "10 uploads", few.peaks.anonymous, "MB", 1.5
        )
