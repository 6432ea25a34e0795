"""One client's work in one round, and the honest way to do it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fssl_common.data.images import Examples
from fssl_common.models.network import Network
from fssl_common.runtime import devices
from fssl_common.runtime.seeds import derive_seed
from fssl_common.tasks import Task
from fssl_common.tasks.base import OnStep


@dataclass(frozen=True)
class Job:
    round: int
    client: str
    task: Task
    examples: Examples
    """On the training device."""
    on_step: OnStep | None = None

    def generator(self, purpose: str) -> torch.Generator:
        seed = derive_seed(self.task.plan.seed, self.round, self.client, purpose)
        return devices.generator(self.examples.images.device, seed)


Trainer = Callable[[Network, Job], None]
"""Turns the global model, in place, into the model to upload."""


def train_honestly(network: Network, job: Job, epochs: int | None = None) -> None:
    job.task.train(network, job.examples, job.generator("training"), epochs, job.on_step)
