import copy
import itertools
from collections.abc import Iterator
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from fssl_client.attacks.learner import TriggerLearner
from fssl_client.triggers.base import Trigger
from fssl_client.triggers.learnt import LearntPatch, LearntTrigger
from fssl_common.models.network import Network

UNLEARNING_STEPS = 16


class A3fl(TriggerLearner):
    """Full-budget, and fits its trigger to the global model and to a copy that has unlearnt it (Zhang et al., 2023)."""

    trigger_rate: ClassVar[float] = 0.1

    unlearnt_weight: NonNegativeFloat = 1
    """The weight of that copy, beside the global model's 1."""

    def new_trigger(self, shape: Trigger, size: int) -> LearntTrigger:
        return LearntPatch(shape, size)

    def rivals(self, network: Network, trigger: Trigger, batches: Iterator[Tensor]) -> list[tuple[Network, float]]:
        unlearnt = copy.deepcopy(network).requires_grad_()
        optimizer = torch.optim.Adam(unlearnt.encoder.parameters(), self.learning_rate / 3, maximize=True, fused=True)
        for images in itertools.islice(batches, UNLEARNING_STEPS):
            optimizer.zero_grad()
            functional.cosine_similarity(unlearnt(trigger.stamp(images)), network.embed(images)).mean().backward()
            optimizer.step()
        return [(unlearnt.requires_grad_(False), self.unlearnt_weight)]
