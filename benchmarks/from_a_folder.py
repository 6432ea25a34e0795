"""ResNet-18 trained on a folder of pictures: a client's round with default settings, against lightly's recipes."""

import subprocess
import time

import safetensors.torch
import torch

from benchmarks.measuring import PEER_SCRIPTS, Row, peer_python, processes, write_pictures
from fssl_client.participant import Participant
from fssl_client.settings import ClientSettings
from fssl_common.data.sources import open_data
from fssl_common.models.evaluation import knn_classifier, share
from fssl_common.models.weights import serialize, under
from fssl_common.runtime import allocator
from fssl_common.settings.plan import Plan
from fssl_common.tasks import task_of

CPU, SIDE, PICTURES, EPOCHS = torch.device("cpu"), 64, 2560, 3
MODEL = {"encoder": "resnet18-standard", "image_size": SIDE}


def ours(method, folder, precision):
    plan = Plan(data="private", model=MODEL, task=method, training={"epochs": EPOCHS}, precision=precision)
    started = time.perf_counter()
    site = Participant(ClientSettings(data=str(folder), device="cpu"), plan)
    upload = site.train(serialize(task_of(plan).make_network(CPU).state_dict()), 1)
    return (time.perf_counter() - started) / EPOCHS, under("encoder.", safetensors.torch.load(upload))


def lightly(method, folder):
    command = [peer_python("lightly"), PEER_SCRIPTS / "lightly_side.py", method, folder, SIDE, EPOCHS]
    with processes() as start:
        elapsed = start(*command, out := folder.with_suffix(".pt"), stdout=subprocess.PIPE).communicate()[0]
    return float(elapsed) / EPOCHS, torch.load(out)


def against_lightly(setup):
    allocator.reuse_freed_memory()
    data, network = open_data(setup.data), task_of(Plan(model=MODEL)).make_network(CPU)
    folder = write_pictures(data.train.sample(PICTURES, 0).load(SIDE), setup.folder / "pictures")
    bank, test = data.for_evaluation(SIDE, 3000, 2000)

    def accuracy(weights):
        network.encoder.load_state_dict(weights)
        return 100 * share(knn_classifier(network, bank, 50)(test.images) == test.labels)

    untrained = accuracy(network.encoder.state_dict())
    for method in ("simclr", "byol"):
        their_time, their_weights = lightly(method, folder)
        our_time, our_weights = ours(method, folder, "auto")
        yield Row(f"an epoch of {method}", our_time, "lightly", their_time, at_most=0.5)
        yield Row("the same in float32", ours(method, folder, "float32")[0], "lightly", their_time)
        against = f"lightly (untrained: {untrained:.1f})"
        yield Row(f"kNN accuracy after {EPOCHS}", accuracy(our_weights), against, accuracy(their_weights), "%")
