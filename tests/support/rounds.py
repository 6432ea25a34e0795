"""Rounds made by hand, for trying defenses."""

import torch
from torch import nn

from fssl_common.models.bare_module import wrap
from fssl_common.settings.layers import read_toml
from fssl_common.settings.plan import DIGIT_DEFAULTS, ModelSettings, Plan, TaskChoice, Training
from fssl_common.tasks import task_of
from fssl_server.defenses.aggregator import Aggregator
from fssl_server.defenses.round import Inspector, Round, Upload
from fssl_server.settings import Aggregation

PLAN = Plan(model=ModelSettings(image_size=16), training=Training(epochs=1, batch_size=128))
SUPERVISED_PLAN = PLAN.model_copy(update={"task": TaskChoice(name="supervised", classes=3)})
DIGIT_TASK = TaskChoice(**read_toml(DIGIT_DEFAULTS)["task"])
CPU = torch.device("cpu")
# Settings that keep the slow rules short, where their findings do not matter.
BRIEF = {"triggerscan": {"steps": 3}, "sentry": {"steps": 3, "repair_steps": 2}, "deepsight": {"probes": 4}}


def images(count=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, 3, 16, 16), generator=generator, dtype=torch.uint8)


def make_round(base, uploads, network, priors=None):
    pairs = enumerate(zip(uploads, priors or [1] * len(uploads), strict=True))
    uploads = [Upload(f"client-{number:02}", weights, prior=prior) for number, (weights, prior) in pairs]
    return Round(base, uploads, Inspector(network, images(), None, task_of(PLAN), "secret"))


def inspector_of(task, pictures, labels=None, device=CPU):
    labels = None if labels is None else labels.to(device)
    return Inspector(task.make_network(device), pictures.to(device), labels, task, "secret")


def aggregator_of(defense, task, pictures, labels=None, device=CPU, **aggregation):
    return Aggregator(Aggregation(**aggregation), defense, inspector_of(task, pictures, labels, device))


def vector_round(rows, base=None, embeddings=None, priors=None):
    """A model that is one vector, "w". Upload i is base + rows[i]."""
    rows = torch.as_tensor(rows, dtype=torch.float32).reshape(len(rows), -1)
    base = torch.zeros(rows.shape[1]) if base is None else torch.as_tensor(base, dtype=torch.float32)
    network, _ = wrap(nn.ParameterDict({"w": nn.Parameter(base.clone())}), None, CPU)
    round = make_round({"w": base}, [{"w": base + row} for row in rows], network, priors)
    if embeddings is not None:
        vars(round)["embeddings"] = torch.as_tensor(embeddings, dtype=torch.float64)
    return round


def fresh_network(plan=PLAN):
    return task_of(plan).make_network(CPU)


def perturbed(base, seed, amount=0.02):
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, tensor in base.items():
        noise = torch.randn(tensor.shape, generator=generator)
        if not tensor.is_floating_point():
            weights[name] = tensor + seed % 7
        elif name.endswith("running_var"):
            weights[name] = (tensor + noise).clamp(min=0)
        else:
            weights[name] = tensor + amount * noise
    return weights


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
