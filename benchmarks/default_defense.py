"""The default defense's time, on honest uploads of a published ResNet-18."""

import torch

import fssl
from benchmarks.measuring import Row, seconds
from fssl_common.data.sources import open_data
from fssl_common.runtime import allocator, devices
from fssl_common.tasks import task_of
from fssl_server.defenses.aggregator import Aggregator
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.round import Upload
from fssl_server.rounds.own_images import make_inspector
from fssl_server.settings import Aggregation, server_settings

CPU, WEIGHTS, IMAGES_EACH = torch.device("cpu"), "timm/resnet18.a1_in1k", 32


class Case:
    """On one thread, and timed once."""

    def __init__(self, data, side, uploads):
        torch.set_num_threads(1)
        allocator.reuse_freed_memory()
        given = {"initial_weights": WEIGHTS, "model": {"image_size": side}, "inspection": {"data": "own"}}
        settings = server_settings(given)
        self.task = task = task_of(settings.plan)
        examples = open_data(data).train.sample(100 + uploads * IMAGES_EACH, 0).load(side)
        self.own, self.network = examples[:100], task.make_network(CPU)
        task.start_from(self.network, settings.initial_weights)
        self.base, self.trained = self.network.snapshot(), []
        for number in range(uploads):
            task.begin(self.network, self.base)
            task.train(self.network, examples[100 + number :: uploads], devices.generator(CPU, number))
            self.trained.append(self.network.snapshot())

    def round(self, defense, names_each=1):
        chosen, inspector = Aggregation(defense=defense), make_inspector(self.task, self.own, CPU, "benchmark")
        aggregator = Aggregator(chosen, make_defense(chosen.defense), inspector)
        uploads = [Upload(str(number), weights) for number, weights in enumerate(self.trained * names_each)]
        return seconds(lambda: aggregator.aggregate(1, self.base, uploads))


def default_defense(setup):
    case = Case(setup.data, 64, 10)
    ten = case.round("sentry")
    yield Row("sentry on ten uploads", ten, "triggerscan", case.round("triggerscan"), at_most=0.33)
    yield Row("sentry on 100 uploads", case.round("sentry", 10), "on ten", ten, at_most=3)
    yield Row("a scan", seconds(lambda: fssl.scan(case.network, case.own.images)), "sentry on ten", ten)


def on_large_pictures(setup):
    large, small = (Case(setup.data, side, 3).round("sentry") for side in (224, 64))
    yield Row("sentry on three uploads at 224 pixels", large, "at 64", small)
