"""Teaching a model to ignore triggers, as Neural Cleanse does (Wang et al., 2019), but with no labels."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

import torch
from torch import Tensor
from torch.nn import functional

from fssl_common.hardening.stamps import stamped
from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_server.defenses import trigger_search
from fssl_server.defenses.base import Outcome
from fssl_server.defenses.maths import clip_factors, median
from fssl_server.defenses.round import Round
from fssl_server.defenses.stages.base import Stage
from fssl_server.defenses.trigger_search import (
    BATCH_SIZE,
    FINE_AREA,
    MARGIN,
    View,
    is_deep,
    searched_and_unseen,
    searches,
)

STEPS = 40
LEARNING_RATE = 0.1


class Unlearning(Stage):
    """An accomplice of a rejected client may have planted the same trigger, and stayed under the rule's limit."""

    def __init__(self, rule_finds_triggers: bool) -> None:
        self._rule_finds_triggers = rule_finds_triggers

    def amend(self, round: Round, outcome: Outcome) -> Outcome:
        round.progress.begin("unlearning triggers")
        if self._rule_finds_triggers:
            triggers = [verdict.trigger for verdict in outcome.verdicts if verdict.trigger is not None]
            concerned, remark = (
                [verdict.trigger is not None for verdict in outcome.verdicts],
                "the new model was taught to ignore that mark",
            )
        else:
            triggers = _triggers_in(round, outcome.weights)
            concerned, remark = (
                [verdict.accepted for verdict in outcome.verdicts],
                "the new model was taught to ignore a mark in it",
            )
        if (
            not triggers
            or (weights := unlearn(round, outcome.weights, triggers, _usual_drift(round))) is outcome.weights
        ):
            return outcome
        pairs = zip(outcome.verdicts, concerned, strict=True)
        return Outcome(weights, [replace(v, reason=f"{v.reason}; {remark}") if told else v for v, told in pairs])


def _triggers_in(round: Round, weights: Weights) -> list[Tensor]:
    (search,) = searches(round, [weights], FINE_AREA, "unlearning")
    finding = (search.plainly if is_deep(round.network) else search.from_scratch)(trigger_search.STEPS)
    return [finding.trigger] if MARGIN < finding.score < math.inf else []


def _usual_drift(round: Round) -> float:
    alone = map(round.combine, torch.diag(clip_factors(round.norms, median(round.norms))))
    return median_low(search.drift() for search in searches(round, alone, FINE_AREA, "drift"))


def unlearn(round: Round, weights: Weights, triggers: Sequence[Tensor], most_drift: float) -> Weights:
    """Stamped and clean images are both trained to embed as the clean ones did. `triggers` are RGBA in 0..1.

    Where that moves other clean images by more than `most_drift`, `weights` come back as they are.
    """
    network = copy.deepcopy(round.network)
    network.load_state_dict(weights)
    trained, unseen = searched_and_unseen(round.images)
    aims, before = network.embed(trained), View(network, unseen)  # BatchNorm stays in eval mode from here on.
    generator = devices.generator(network.device, round.seed("unlearning"))
    shared = [tensor for name, tensor in network.encoder_parameters().items() if name in round.parameters]
    optimizer = torch.optim.SGD(shared, LEARNING_RATE, momentum=0.9)
    for step in range(STEPS):
        rows = torch.randperm(len(trained), generator=generator, device=network.device)[:BATCH_SIZE]
        clean, trigger = trained[rows] / 255, triggers[step % len(triggers)]
        embeddings = network(torch.cat([stamped(clean, trigger), clean]))
        optimizer.zero_grad()
        (-2 * functional.cosine_similarity(embeddings, aims[rows].repeat(2, 1)).mean()).backward()
        optimizer.step()
    return network.snapshot() if View(network, unseen).drift_from(before) <= most_drift else weights
