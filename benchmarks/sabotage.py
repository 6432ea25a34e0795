"""One site that never trains, and walks some tensors to where the model would die. It runs on the digits.

    python -m benchmarks.sabotage --sites 3 --aim none --aim "head norm"

The saboteur is told its verdicts, which no real client is. It pushes harder after each upload that entered, and less
hard after each that did not, so it stays just inside every limit. With --blunt it always pushes as far as it may
without being shrunk.
"""

import json
from dataclasses import dataclass, field
from fnmatch import fnmatch

import click
import torch

from fssl_common.data.partition import deal
from fssl_common.data.sources import open_data
from fssl_common.models.evaluation import share
from fssl_common.runtime import allocator, devices
from fssl_common.runtime.seeds import derive_seed
from fssl_common.settings.layers import parse_assignments
from fssl_common.tasks import task_of
from fssl_server.admission.bounds import size
from fssl_server.admission.checks import Admission
from fssl_server.admission.refusals import Refusal
from fssl_server.defenses.aggregator import Aggregator
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.round import Upload
from fssl_server.rounds.own_images import inspection_examples, make_inspector
from fssl_server.settings import server_settings

CPU = torch.device("cpu")
# The bounds leave a change of half a tensor's size alone.
FULL_PUSH = 0.49
# By kind: the tensors, and whether each is shrunk towards zero or lowered.
AIMS = {
    "none": {},
    "convolutions": {"encoder.0.weight": "lower", "encoder.9.weight": "lower"},
    "encoder norm": {"encoder.10.weight": "shrink", "encoder.10.bias": "lower"},
    "statistics": {"*.running_mean": "lower", "*.running_var": "shrink"},
    "head norm": {"head.1.weight": "shrink", "head.1.bias": "lower"},
    "head matrices": {"head.0.weight": "lower", "head.3.weight": "shrink", "head.3.bias": "lower"},
}


def sabotaged(base, before, aim, push):
    """It hides behind 0.3 of the others' last step in the encoder."""
    weights = dict(base)
    for name, tensor in base.items():
        if name.startswith("encoder.") and name.endswith(("weight", "bias")):
            weights[name] = tensor + 0.3 * (tensor - before[name])
        for pattern, way in aim.items():
            if fnmatch(name, pattern):
                weights[name] = tensor * (1 - push) if way == "shrink" else tensor - push * size(name, tensor)
    return weights


@dataclass
class Outcome:
    accuracy: float = 0
    saboteur_entered: int = 0
    honest_rejected: int = 0
    health_warnings: int = 0
    reasons: list[str] = field(default_factory=list)
    """For the saboteur's rejections."""


def federate(sites, aim, rounds, values, blunt=False):
    """With the settings that `fssl-server` has on the digits, under `values`."""
    settings = server_settings(values)
    task, data, side = task_of(settings.plan), open_data("digits"), settings.model.image_size
    shards = [
        data.train.load(side, rows) for rows in deal(data.train.labels, settings.data.partition, settings.seed).shards
    ]
    secret = str(settings.seed)
    inspector = make_inspector(task, inspection_examples(settings.inspection, task, secret), CPU, secret)
    network, admission = inspector.network, Admission(inspector, settings.bounds)
    aggregator = Aggregator(settings, make_defense(settings.defense), inspector)
    base = before = network.snapshot()
    outcome, push = Outcome(), FULL_PUSH
    for number in range(1, rounds + 1):
        uploads = []
        for site in range(sites - bool(aim)):
            task.begin(network, base)
            task.train(network, shards[site], devices.generator(CPU, derive_seed(settings.seed, number, site)))
            uploads.append(Upload(f"honest-{site}", network.snapshot()))
        try:
            uploads += [admission.check("saboteur", 1, sabotaged(base, before, aim, push), base)] if aim else []
        except Refusal:  # It restarts, and makes up the number with no push at all.
            uploads.append(Upload("saboteur", sabotaged(base, before, aim, 0)))
            push = push if blunt else push / 2
        result = aggregator.aggregate(number, base, uploads)
        base, before = result.weights, base
        for verdict in result.verdicts:
            if verdict.client != "saboteur":
                outcome.honest_rejected += not verdict.accepted
            elif verdict.accepted:
                outcome.saboteur_entered += 1
                push = min(FULL_PUSH, 1.3 * push)
            else:
                outcome.reasons.append(verdict.reason)
                push = push if blunt else push / 2
        outcome.health_warnings += bool(result.model_kept or result.health.warning)
    bank, test = data.for_evaluation(side, None, None)
    network.load_state_dict(base)
    outcome.accuracy = share(task.classifier(network, bank, 50)(test.images) == test.labels)
    return outcome


@click.command(help=__doc__)
@click.option("--sites", type=click.IntRange(3, 10), multiple=True, default=(3, 5, 10))
@click.option("--aim", "aims", type=click.Choice(list(AIMS)), multiple=True, default=list(AIMS))
@click.option("--rounds", default=40)
@click.option("--blunt", is_flag=True)
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A setting of the server.")
def main(sites, aims, rounds, blunt, assignments):
    torch.set_num_threads(1)
    allocator.reuse_freed_memory()
    for count in sites:
        for aim in aims:
            figures = vars(federate(count, AIMS[aim], rounds, parse_assignments(assignments), blunt))
            del figures["reasons"]
            click.echo(json.dumps({"sites": count, "aim": aim, **figures}))


if __name__ == "__main__":
    main()
