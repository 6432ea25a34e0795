"""Each finished feature on a small and a large input: as a command, and in a Python that has loaded its libraries."""

import contextlib
import io
import itertools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

import fssl
from benchmarks.measuring import Row, seconds, write_pictures
from fssl.cli import main
from fssl_common.data.sources import open_data
from fssl_common.models.files import save_encoder
from fssl_common.settings.plan import Plan
from fssl_common.tasks import task_of
from fssl_server.storage.run_folder import RunFolder

UPLOADS, OWN_IMAGES, REPORTED_ROUNDS = 3, 100, 1000


@dataclass(frozen=True)
class Size:
    encoder: str
    side: int
    pictures: int
    clients: int


SIZES = {"small": Size("small-cnn", 32, 500, 10), "large": Size("resnet34-standard", 64, 5000, 100)}


class Features:
    """Each method gives the command's seconds and Python's. Neither finds pictures in the cache."""

    def __init__(self, size, data, folder):
        self._size, self._folder, self._numbers = size, folder, itertools.count()
        self._pictures, self._model = folder / "pictures", folder / "model.safetensors"
        write_pictures(open_data(data).train.sample(size.pictures, 0).load(2 * size.side), self._pictures)
        self._own = open_data(str(self._pictures)).train.sample(OWN_IMAGES, 0).load(size.side)
        self._plan = Plan(model={"encoder": size.encoder, "image_size": size.side})
        self._task = task_of(self._plan)
        self._network = self._task.make_network(torch.device("cpu"))
        self._base = self._network.snapshot()
        self._base = self._trained(0)
        save_encoder(self._model, self._base, self._plan)

    def loading(self):
        return self._both(lambda: ["data", self._pictures, "--size", self._size.side, "--save", self._new(".npz")])

    def client(self):
        """From its start to the end of a round of one step."""

        def served(take_part):
            with self._server(self._new()) as server:
                return self._timed(lambda: take_part(server.address))

        return (
            served(lambda address: _run("fssl-client", "--server", address, "--data", self._pictures)),
            served(lambda address: fssl.Client(address, data=self._pictures).run()),
        )

    def defense(self):
        uploads, folder = {str(number): self._trained(number) for number in range(1, UPLOADS + 1)}, self._new()
        folder.mkdir()
        for client, weights in uploads.items():
            save_encoder(folder / f"{client}.safetensors", weights, self._plan)
        return self._both(
            lambda: ["inspect", self._model, folder, "--inspection-data", self._pictures],
            lambda: fssl.Aggregator(self._network, self._own.images).aggregate(self._base, uploads),
        )

    def scan(self):
        return self._both(
            lambda: ["scan", self._model, "--data", self._pictures],
            lambda: fssl.scan(fssl.load_encoder(self._model), self._own.images),
        )

    def repair(self):
        return self._both(
            lambda: ["repair", self._model, "--data", self._pictures, "--out", self._new(".safetensors")],
            lambda: fssl.repair(fssl.load_encoder(self._model), self._own.images),
        )

    def evaluate(self):
        return self._both(lambda: ["evaluate", self._model, "--data", self._pictures, "--target", "0"])

    def export(self):
        return self._both(lambda: ["export", self._model, "--format", "onnx", "--out", self._new(".onnx")])

    def report(self):
        """One real round's record stands for each round and client."""
        with self._server(run := self._new()) as server:
            fssl.Client(server.address, data=self._pictures).run()
        (record,), clients = RunFolder(run).records(), [f"site-{number}" for number in range(self._size.clients)]
        with RunFolder(run).log.open("w") as log:
            for number in range(1, REPORTED_ROUNDS + 1):
                scored = zip(clients, torch.rand(len(clients)).tolist(), strict=True)
                verdicts = [record.verdicts[0].model_copy(update={"client": c, "score": s}) for c, s in scored]
                changed = {"round": number, "selected": clients, "verdicts": verdicts}
                print(record.model_copy(update=changed).model_dump_json(), file=log)
        return self._both(lambda: ["report", run, "--out", self._new()])

    def _trained(self, seed):
        self._task.begin(self._network, self._base)
        self._task.train(self._network, self._own[:32], torch.Generator().manual_seed(seed), epochs=2)
        return self._network.snapshot()

    def _server(self, run_dir):
        plan = {"model.encoder": self._size.encoder, "model.image_size": self._size.side, "training.max_steps": 1}
        alone = {"defense": "fedavg", "inspection_data": "noise", "min_clients": 1, "rounds": 1}
        return fssl.Server(listen="127.0.0.1:0", data="private", run_dir=run_dir, settings=plan, **alone)

    def _both(self, arguments, call=None):
        """Where the API has no such call, Python runs the command's own function."""
        call = call or (lambda: main(list(map(str, arguments())), standalone_mode=False))
        return self._timed(lambda: _run("fssl", *arguments())), self._timed(call)

    def _timed(self, work):
        with (
            mock.patch.dict(os.environ, FSSL_CACHE=str(self._new())),
            contextlib.chdir(self._folder),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            return seconds(work)

    def _new(self, suffix=""):
        return self._folder / f"{next(self._numbers)}{suffix}"


def _run(program, *arguments):
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, timeout=1800)
    assert ended.returncode == 0, ended.stderr.decode()


FEATURES = ("loading", "client", "defense", "scan", "repair", "evaluate", "export", "report")


def features(setup):
    for name, size in SIZES.items():
        case = Features(size, setup.data, setup.folder / name)
        for feature in FEATURES:
            command, python = getattr(case, feature)()
            yield Row(f"{feature}, {name}: the command", command, "Python", python)
