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

CPU, SIDE, UPLOADS, IMAGES_EACH = torch.device("cpu"), 64, 10, 32


def default_defense(setup):
    """On one thread, once each. The hundred uploads are the ten, under ten names each."""
    torch.set_num_threads(1)
    allocator.reuse_freed_memory()
    given = {"initial_weights": "timm/resnet18.a1_in1k", "model": {"image_size": SIDE}, "inspection": {"data": "own"}}
    settings = server_settings(given)
    task, examples = (
        task_of(settings.plan),
        open_data(setup.data).train.sample(100 + UPLOADS * IMAGES_EACH, 0).load(SIDE),
    )
    task.start_from(network := task.make_network(CPU), settings.initial_weights)
    base, trained = network.snapshot(), []
    for number in range(UPLOADS):
        task.begin(network, base)
        task.train(network, examples[100 + number :: UPLOADS], devices.generator(CPU, number))
        trained.append(network.snapshot())

    def round_of(defense, count):
        chosen, inspector = Aggregation(defense=defense), make_inspector(task, examples[:100], CPU, "benchmark")
        aggregator = Aggregator(chosen, make_defense(chosen.defense), inspector)
        return seconds(
            lambda: aggregator.aggregate(1, base, [Upload(str(n), trained[n % UPLOADS]) for n in range(count)])
        )

    ten = round_of("sentry", UPLOADS)
    yield Row("sentry on ten uploads", ten, "triggerscan", round_of("triggerscan", UPLOADS), at_most=0.33)
    yield Row("sentry on 100 uploads", round_of("sentry", 10 * UPLOADS), "on ten", ten, at_most=3)
    yield Row("a scan", seconds(lambda: fssl.scan(network, examples.images[:100])), "sentry on ten", ten)
