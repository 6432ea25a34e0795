"""One client's work in one round, and the honest way to do it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from fssl_common.data.images import Examples
from fssl_common.errors import SettingsError
from fssl_common.models.network import Network
from fssl_common.runtime import devices
from fssl_common.runtime.seeds import derive_seed
from fssl_common.tasks import Task
from fssl_common.tasks.batches import OnStep


@dataclass(frozen=True)
class Job:
    """What a trainer is given, beside the network. The examples of `Client` and `Attack` use one."""

    round: int
    client: str
    task: Task
    """Its `plan.training` has the operator's epochs, batch size and rate, and its `train` is the honest loop."""
    examples: Examples
    """`images` as uint8 and their `labels`, on the training device. `task.batches` goes through them."""
    on_step: OnStep | None = None
    """Call it with the steps done and the steps in all. It shows progress, and raises once the round is over."""
    losses: list[float] = field(default_factory=list)
    """Append your training's loss, and the operator sees the mean."""

    def generator(self, purpose: str) -> torch.Generator:
        """On the training device. It follows the run's seed, the round, the client and `purpose`."""
        seed = derive_seed(self.task.plan.seed, self.round, self.client, purpose)
        return devices.generator(self.examples.labels.device, seed)


Trainer = Callable[[Network, Job], object]
"""Turns the global model, in place, into the model to upload."""


def check_in_place(returned: object, network: Network) -> None:
    """A trainer that hands its work back would upload the global model unchanged."""
    is_weights = isinstance(returned, Mapping) and returned.keys() & network.sharing.keys()
    if is_weights or (isinstance(returned, nn.Module) and returned not in set(network.modules())):
        raise SettingsError(
            "Train the given network in place, or load the result into it. What is returned is not used."
        )


def train_honestly(network: Network, job: Job, epochs: int | None = None) -> None:
    loss = job.task.train(network, job.examples, job.generator("training"), epochs, job.on_step, job.round)
    job.losses.append(float(loss))
