"""Rounds made by hand, for trying defenses."""

from collections import OrderedDict

import torch
from torch import nn

from fssl_common.settings.plan import ModelSettings, Plan, TaskSettings, Training
from fssl_common.tasks import task_of
from fssl_server.defenses.round import Round, Upload

PLAN = Plan(model=ModelSettings(image_size=16), training=Training(epochs=1, batch_size=128))
SUPERVISED_PLAN = PLAN.model_copy(update={"task": TaskSettings(name="supervised", classes=3)})
CPU = torch.device("cpu")


def images(count=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, 3, 16, 16), generator=generator, dtype=torch.uint8)


def make_round(base, uploads, network, priors=None):
    uploads = [Upload(f"client-{number:02}", weights) for number, weights in enumerate(uploads)]
    priors = torch.ones(len(uploads)) if priors is None else torch.tensor(priors)
    return Round(1, base, uploads, priors.double(), images(), network, task_of(PLAN), "secret", torch.full((8,), -1))


def vector_round(rows, base=None, embeddings=None, priors=None):
    """A model that is one vector, "w". Upload i is base + rows[i]."""
    rows = torch.as_tensor(rows, dtype=torch.float32).reshape(len(rows), -1)
    base = torch.zeros(rows.shape[1]) if base is None else torch.as_tensor(base, dtype=torch.float32)
    network = nn.ParameterDict(OrderedDict(w=nn.Parameter(base.clone())))
    network.device = CPU
    round = make_round({"w": base}, [{"w": base + row} for row in rows], network, priors)
    if embeddings is not None:
        vars(round)["embeddings"] = torch.as_tensor(embeddings, dtype=torch.float64)
    return round


def fresh_network(plan=PLAN):
    torch.manual_seed(0)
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
