"""Real server and client processes, and a light client that tests drive by hand."""

import socket
import sys
import time
from pathlib import Path

import grpc
import numpy as np
import safetensors.torch
from click.testing import CliRunner

from fssl.cli import main as fssl_main
from fssl_common.models.weights import serialize
from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.channels import CLIENT_HEADER, TOKEN_HEADER, open_channel
from fssl_common.wire.chunks import cut, sha256
from fssl_common.wire.federation_pb2_grpc import FederationStub
from fssl_common.wire.tls import Credentials
from fssl_lab.launchers.processes import start_party, stop_parties
from fssl_server.storage.run_folder import RunFolder

BIN = Path(sys.executable).parent
PATIENCE = 120
TINY = {
    "data.name": "private",
    "inspection.data": "noise",
    "inspection.images": 8,
    "defense": "eminspector",
    "model.image_size": 16,
    "training.epochs": 1,
    "threads": 1,
    "device": "cpu",
}


def sets(values):
    return [part for key, value in values.items() for part in ("--set", f"{key}={value}")]


def fssl(*arguments, code=0):
    """Runs the command in this process, and returns what it printed (with its errors, if it should fail)."""
    result = CliRunner().invoke(fssl_main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output if code else result.stdout


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def random_images(path, count=8, seed=0):
    rng = np.random.default_rng(seed)
    np.savez(path, x=rng.integers(256, size=(count, 16, 16, 3), dtype=np.uint8), y=np.arange(count) % 2)
    return path


class Party:
    def __init__(self, package, arguments, log):
        self.log_file = log
        self.process = start_party(package, list(map(str, arguments)), log)

    @property
    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def says(self, text):
        wait_until(lambda: text in self.log or not self.process.is_alive())
        assert text in self.log, self.log

    def ends(self, code=0):
        self.process.join(PATIENCE)
        assert self.process.exitcode == code, self.log
        assert "Traceback" not in self.log, self.log
        return self.log

    def kill(self):
        self.process.kill()
        self.process.join()


class Parties:
    def __init__(self, folder):
        self.folder, self._started, self._puppets = folder, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for puppet in self._puppets:
            puppet.channel.close()
        for party in self._started:
            party.process.kill()
        stop_parties([party.process for party in self._started])

    def start(self, package, *arguments):
        self._started.append(Party(package, arguments, self.folder / f"{len(self._started)}.log"))
        return self._started[-1]

    def server(self, *flags, run="run", listen="127.0.0.1:0", ready=True, **settings):
        """Settings are given with __ for a dot."""
        folder = RunFolder(self.folder / run)
        values = TINY | {key.replace("__", "."): value for key, value in settings.items()}
        server = self.start("fssl_server", "--run-dir", folder.path, "--listen", listen, *flags, *sets(values))
        server.folder = folder
        if ready:
            server.says("Listening on")
            server.address = server.log.split("Listening on ")[1].split()[0]
        return server

    def client(self, address, name, *flags):
        data = random_images(self.folder / f"{name}-{len(self._started)}.npz", seed=sum(name.encode()))
        return self.start(
            "fssl_client", "--server", address, "--id", name, "--data", data, "--set", "threads=1", *flags
        )

    def puppet(self, address, name, tls=None, token=None):
        self._puppets.append(Puppet(address, name, tls, token))
        return self._puppets[-1]

    def joined(self, server, *names):
        return [self.puppet(server.address, name).join() for name in names]


class Puppet:
    """Speaks the protocol as the proto file describes it, with no retries."""

    def __init__(self, address, name, tls=None, token=None):
        credentials = tls and Credentials(*((tls / file).read_bytes() for file in ("ca.pem", "cert.pem", "key.pem")))
        self.name, self.channel = name, open_channel(address, credentials)
        self.stub = FederationStub(self.channel)
        self.metadata = ((CLIENT_HEADER, name), (TOKEN_HEADER, token or f"sixteen-characters-{name}"))

    def call(self, method, request):
        return getattr(self.stub, method)(request, timeout=PATIENCE, metadata=self.metadata)

    def join(self):
        self.call("Join", pb.JoinRequest())
        return self

    def status(self, token=""):
        return self.call("GetStatus", pb.GetStatusRequest(operator_token=token))

    def task(self):
        return wait_until(lambda: (task := self.call("WaitForTask", pb.WaitForTaskRequest())).kind and task)

    def download(self, task):
        return b"".join(c.data for c in self.call("DownloadModel", pb.DownloadModelRequest(sha256=task.model.sha256)))

    def upload(self, number, content, samples=8):
        self.call("UploadModel", iter(upload_messages(number, content, samples)))

    def answer(self, change=None):
        """Takes a task, and uploads the model as `change` leaves it."""
        task = self.task()
        weights = safetensors.torch.load(self.download(task))
        if change:
            change(weights)
        self.upload(task.round, serialize(weights))
        return task


def upload_messages(number, content, samples=8, size=None, digest=None):
    blob = pb.Blob(size=len(content) if size is None else size, sha256=digest or sha256(content))
    header = pb.UploadModelRequest(header=pb.UploadHeader(round=number, model=blob, samples=samples))
    return [header, *(pb.UploadModelRequest(data=chunk) for chunk in cut(content))]


def code_of(call, *arguments):
    """The name of the status code that a call ends with."""
    try:
        call(*arguments)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def nudge(weights):
    weights["head.3.bias"].add_(0.01)
