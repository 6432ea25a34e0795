"""The rules alone, on ten ResNet-18 uploads that are mapped from files."""

import json
import statistics
import subprocess
import time

import numpy as np
import torch

from benchmarks.measuring import PEER_SCRIPTS, Row, in_turns, peer_python, processes
from fssl_common.models.weights import read_weights, serialize
from fssl_common.settings.plan import ModelSettings, Plan
from fssl_common.tasks import task_of
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.round import Inspector, Round, Upload
from fssl_server.settings import DefenseChoice

UPLOADS = 10


class Case:
    def __init__(self, folder):
        torch.manual_seed(0)
        self.task = task_of(Plan(model=ModelSettings(encoder="resnet18")))
        self.network = self.task.make_network(torch.device("cpu"))
        self.base, self.uploads = self.network.snapshot(), []
        self.images = torch.randint(256, (100, 3, 32, 32), dtype=torch.uint8)
        self.inspector = Inspector(self.network, self.images, None, self.task)
        self.real_valued = [name for name, tensor in self.base.items() if tensor.is_floating_point()]
        for number in range(UPLOADS):
            moved = {name: self.base[name] + 0.01 * torch.randn(self.base[name].shape) for name in self.real_valued}
            (folder / str(number)).write_bytes(serialize(self.base | moved))
            self.uploads.append(Upload(str(number), read_weights(folder / str(number))))

    def aggregate(self, defense):
        round = Round(self.base, self.uploads, self.inspector)
        return make_defense(DefenseChoice(name=defense)).aggregate(round).weights


def against_flower(setup):
    """On one thread, since NumPy's sorting uses no more."""
    torch.set_num_threads(1)
    case, out = Case(setup.folder), setup.folder / "result.npz"
    files = [setup.folder / f"{upload.client}.npz" for upload in case.uploads]
    for file, upload in zip(files, case.uploads, strict=True):
        np.savez(file, *(upload.weights[name].numpy() for name in case.real_valued))
    with processes() as start:
        flower = start(
            peer_python("flower"),
            PEER_SCRIPTS / "flower_side.py",
            "rules",
            *files,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for rule in ("krum", "median", "trimmed-mean"):
            ours, theirs = [], []
            for _ in range(setup.repeats):
                print(json.dumps([rule, str(out)]), file=flower.stdin, flush=True)
                theirs.append(float(flower.stdout.readline()))
                started = time.perf_counter()
                combined = case.aggregate(rule)
                ours.append(time.perf_counter() - started)
            with np.load(out) as expected:
                for name, array in zip(case.real_valued, expected.values(), strict=True):
                    np.testing.assert_allclose(combined[name].numpy(), array, rtol=1e-6, atol=1e-7)
            yield Row(
                f"{rule}, equal results", statistics.median(ours), "Flower", statistics.median(theirs), at_most=0.5
            )


def inspection(setup):
    case = Case(setup.folder)
    ready = (case.images / 255).contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def bare():
        for _ in range(UPLOADS):
            case.network.encoder.eval()(ready)

    ours, limit = in_turns(setup.repeats, lambda: case.aggregate("eminspector"), bare)
    yield Row("eminspector", ours, "ten bare forward passes", limit, at_most=1.15)
