"""Teaching a model to ignore triggers, as Neural Cleanse does (Wang et al., 2019), but with no labels."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_server.defenses.round import Round
from fssl_server.defenses.trigger_search import BATCH_SIZE, SEARCH_SHARE, View

STEPS = 40
LEARNING_RATE = 0.1


def unlearn(round: Round, weights: Weights, triggers: Sequence[Tensor], most_drift: float) -> Weights:
    """Stamped and clean images are both trained to embed as the clean ones did. `triggers` are RGBA in 0..1.

    Where that moves other clean images by more than `most_drift`, `weights` come back as they are.
    """
    network = copy.deepcopy(round.network)
    network.load_state_dict(weights)
    trained, unseen = round.images.tensor_split([int(SEARCH_SHARE * len(round.images))])
    aims, before = network.embed(trained), View(network, unseen)  # BatchNorm stays in eval mode from here on.
    generator = devices.generator(network.device, round.seed("unlearning"))
    optimizer = torch.optim.SGD(network.encoder.parameters(), LEARNING_RATE, momentum=0.9)
    for step in range(STEPS):
        rows = torch.randperm(len(trained), generator=generator, device=network.device)[:BATCH_SIZE]
        clean, trigger = trained[rows] / 255, triggers[step % len(triggers)]
        embeddings = network(torch.cat([clean.lerp(trigger[:3], trigger[3:]), clean]))
        optimizer.zero_grad()
        (-2 * functional.cosine_similarity(embeddings, aims[rows].repeat(2, 1)).mean()).backward()
        optimizer.step()
    return network.snapshot() if View(network, unseen).drift_from(before) <= most_drift else weights
