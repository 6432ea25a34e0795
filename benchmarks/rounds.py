"""Whole rounds with no training, over loopback."""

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

from benchmarks.measuring import PEER_SCRIPTS, Peaks, Row, peer_python, processes
from fssl_common.models.weights import read_weights
from fssl_common.settings.plan import ModelSettings
from fssl_server.settings import ServerSettings
from fssl_server.storage.run_folder import RunFolder
from fssl_server.storage.startup import first_model
from tests.support import flower, peers

CLIENTS = 10
RESNET, VIT = ModelSettings(encoder="resnet18"), ModelSettings(encoder="timm:vit_base_patch16_224", image_size=224)
# For ten of them, Flower's server and clients would need about 50 GB.
VIT_CLIENTS = 3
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


def server_flags(run_dir, address, defense, uploads, rounds, model):
    settings = {f"model.{key}": value for key, value in model.model_dump(exclude_unset=True).items()}
    settings |= {"data.name": "private", "inspection.data": "noise", "keep_models": "none"}
    flags = ["--run-dir", run_dir, "--listen", address, "--rounds", rounds, "--min-clients", uploads]
    return [*flags, "--defense", defense, "--device", "cpu", *(f"--set={key}={v}" for key, v in settings.items())]


def ours(setup, defense, uploads, rounds, model=RESNET, decode=False):
    """Returns the rounds' records and ends, and the server's peak memory. Ten processes hold all the clients."""
    folder, address = RunFolder(setup.folder / "run"), free_address()
    flags = server_flags(folder.path, address, defense, uploads, rounds, model)
    with processes() as start:
        server = start(sys.executable, "-m", "fssl_server", *flags, **SILENT)
        peaks = Peaks(server)
        wait_for(server, address)
        for first in range(min(CLIENTS, uploads)):
            start(*PARTIES, "clients", address, decode, *(f"c{number}" for number in range(first, uploads, CLIENTS)))
        server.wait()  # With an error, since these clients change nothing.
    records = folder.records()
    assert len(records) == rounds and all(
        len(record.verdicts) == uploads and not record.model_kept for record in records
    )
    ends = [folder.model(record.round).stat().st_mtime for record in records]
    shutil.rmtree(folder.path)
    return records, ends, peaks


def theirs(server_command, client_command, address, clients=CLIENTS):
    with processes() as start:
        server = start(*server_command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        peaks = Peaks(server)
        wait_for(server, address)
        for _ in range(clients):
            start(*client_command, **SILENT)
        return Measured(between(json.loads(server.communicate()[0].splitlines()[-1])), peaks)


def arrays_of(file):
    """Flower's in-place mean takes no integers, so the peers' model goes without BatchNorm's counters."""
    return [tensor.numpy() for tensor in read_weights(file).values() if tensor.is_floating_point()]


class Contest:
    """The same rounds under fssl, at once, and under each peer on request."""

    def __init__(self, setup, model, clients):
        self._folder, self._clients, self._rounds = setup.folder, clients, 2 * setup.repeats
        self._file, self._arrays = setup.folder / "model.safetensors", setup.folder / "model.npz"
        self._file.write_bytes(first_model(ServerSettings(model=model)))
        np.savez(self._arrays, *arrays_of(self._file))
        _, ends, peaks = ours(setup, "fedavg", clients, self._rounds, model, decode=True)
        self.ours = Measured(between(ends), peaks)

    def against_flower(self, work):
        side, address = (peer_python("flower"), PEER_SCRIPTS / "flower_side.py"), free_address()
        server = [*side, "server", address, self._arrays, self._clients, self._rounds]
        peer, peaks = theirs(server, [*side, "client", address], address, self._clients), self.ours.peaks
        yield Row(work, self.ours.seconds, "Flower", peer.seconds, at_most=0.33)
        yield Row("the server's peak memory", peaks.resident, "Flower", peer.peaks.resident, "MB", 0.25)
        yield Row("the same without mapped files", peaks.anonymous, "Flower", peer.peaks.anonymous, "MB")

    def bare(self):
        address = free_address()
        server = [*PARTIES, "bare-server", address, self._file, self._clients, self._rounds]
        return theirs(server, [*PARTIES, "bare-client", address, self._rounds], address, self._clients).seconds

    def superlink(self):
        config = f"model='{self._arrays}' clients={self._clients} rounds={self._rounds}"
        command = ["flwr", "run", PEER_SCRIPTS / "superlink_app", "--stream", "--run-config", config]
        with flower.deployment(self._folder, [f"number={number}" for number in range(self._clients)]):
            peers.run(peer_python("flower").parents[1], self._folder, *command, timeout=1800)
        return self._written_times()

    def nvflare(self):
        """Its recipe for NumPy takes a model as one array."""
        np.save(flat := self._arrays.with_suffix(".npy"), np.concatenate(arrays_of(self._file), axis=None))
        command = [peer_python("nvflare"), PEER_SCRIPTS / "nvflare_side.py", "job", flat, self._clients, self._rounds]
        with processes() as start:
            start(*command, **SILENT).wait()
        return self._written_times()

    def _written_times(self):
        times = json.loads((file := self._arrays.with_suffix(".json")).read_text())
        file.unlink()
        assert len(times) == self._rounds
        return between(times)


def against_peers(setup):
    contest = Contest(setup, RESNET, CLIENTS)
    yield from contest.against_flower("a round")
    yield Row("a round", contest.ours.seconds, "bare gRPC with SHA-256", contest.bare())
    yield Row("a round", contest.ours.seconds, "Flower's SuperLink", contest.superlink(), at_most=0.33)
    yield Row("a round", contest.ours.seconds, "NVFlare's simulator", contest.nvflare(), at_most=0.33)


def with_a_large_model(setup):
    few = Contest(setup, VIT, VIT_CLIENTS)
    yield from few.against_flower(f"a round of {VIT_CLIENTS} ViT-B uploads")
    many, against = Contest(setup, VIT, CLIENTS).ours, f"of {VIT_CLIENTS}"
    yield Row(f"a round of {CLIENTS}", many.seconds, against, few.ours.seconds)
    yield Row("its memory, without mapped files", many.peaks.anonymous, against, few.ours.peaks.anonymous, "MB")


def with_more_uploads(setup):
    """A round's time here ends with its aggregate. The commit, which is the same for both, would flatter the ratio."""
    for defense in ("fedavg", "eminspector", "krum"):
        runs = [ours(setup, defense, uploads, setup.repeats) for uploads in (10 * CLIENTS, CLIENTS)]
        many, few = (Measured(statistics.median(r.seconds for r in records), peaks) for records, _, peaks in runs)
        yield Row(f"100 uploads, {defense}", many.seconds, "10 uploads", few.seconds, at_most=11)
        yield Row(
            "its memory, without mapped files", many.peaks.anonymous, "10 uploads", few.peaks.anonymous, "MB", 1.5
        )
