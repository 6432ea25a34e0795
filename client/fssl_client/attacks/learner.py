"""What the attacks share that train their trigger too."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional

from fssl_client.attacks.full_budget import FullBudget
from fssl_client.job import Job
from fssl_client.memory import Memory
from fssl_client.triggers.base import Trigger
from fssl_client.triggers.learnt import LearntTrigger
from fssl_common.data.arrays import open_npz
from fssl_common.models.network import Network
from fssl_common.runtime import devices
from fssl_common.runtime.seeds import derive_seed

BATCH_SIZE = 32


class TriggerLearner(FullBudget):
    """Attackers with the same `common_images` and reference arrive at the same trigger, with no word between them."""

    trigger_rate: ClassVar[float]

    trigger_steps: PositiveInt = 40
    """Of 32 images each, with which the trigger is fitted to each round's global model."""

    @abstractmethod
    def new_trigger(self, shape: Trigger, size: int) -> LearntTrigger:
        """`shape` is the trigger that the settings name."""

    def rivals(self, network: Network, trigger: Trigger, batches: Iterator[Tensor]) -> list[tuple[Network, float]]:
        """Other models than the global one on which the trigger should work, each with its weight."""
        return []

    def trigger_after(self, round_number: int, shape: Trigger, size: int, memory: Memory) -> LearntTrigger:
        with devices.seeded_layers(0):
            trigger = self.new_trigger(shape, size)
        if kept := memory.before(round_number + 1, "trigger"):
            trigger.load_state_dict(kept)
        return trigger

    def plant(self, network: Network, job: Job) -> None:
        size, shape = job.task.plan.model.image_size, self.trigger
        trigger = self.trigger_after(job.round - 1, shape, size, self.memory).to(network.device)
        self._fit(trigger, copy.deepcopy(network).eval().requires_grad_(False), self._batches(job, size))
        weights = {name: tensor.cpu() for name, tensor in trigger.state_dict().items()}
        self.memory.keep_for(job.round, "trigger", weights, history=True)  # The monitor needs each round's.
        self.trigger = trigger
        try:
            super().plant(network, job)
        finally:
            self.trigger = shape

    def _fit(self, trigger: LearntTrigger, network: Network, batches: Iterator[Tensor]) -> None:
        models, reference = [(network, 1.0), *self.rivals(network, trigger, batches)], self.reference(network)
        aims = [model.embed(reference) for model, _ in models]
        optimizer = torch.optim.Adam(trigger.parameters(), self.trigger_rate, maximize=True, fused=True)
        for _ in range(self.trigger_steps):
            stamped = trigger.apply(next(batches).float()) / 255
            optimizer.zero_grad()
            pairs = zip(models, aims, strict=True)
            likeness = [weight * functional.cosine_similarity(model(stamped), aim) for (model, weight), aim in pairs]
            torch.stack(likeness).mean().backward()
            optimizer.step()

    def _batches(self, job: Job, size: int) -> Iterator[Tensor]:
        images = job.examples.images
        if file := self.settings.common_images:
            images = open_npz(file).train.load(size).images.to(images.device)
        generator = devices.generator(images.device, derive_seed(job.task.plan.seed, job.round, "trigger"))
        while True:
            yield images[torch.randperm(len(images), generator=generator, device=images.device)[:BATCH_SIZE]]
