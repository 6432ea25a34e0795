"""The one honest training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fssl_common.data.images import Examples
from fssl_common.models.network import Network
from fssl_common.plan import Plan

OnStep = Callable[[int, int], None]
"""Called with the steps done and the steps in all. It may raise to end the training."""


def batches(
    count: int, batch_size: int, epochs: int, generator: torch.Generator, on_step: OnStep | None = None
) -> Iterator[Tensor]:
    """Shuffled indices in batches of even size, so that no count leaves a tiny last batch or no step."""
    per_epoch = math.ceil(count / batch_size)
    for epoch in range(epochs):
        order = torch.randperm(count, generator=generator, device=generator.device)
        for step, batch in enumerate(order.tensor_split(per_epoch), epoch * per_epoch + 1):
            yield batch
            if on_step:
                on_step(step, epochs * per_epoch)


class Task(ABC):
    min_images = 1

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @abstractmethod
    def make_head(self, features: int) -> nn.Module: ...

    @abstractmethod
    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor: ...

    @abstractmethod
    def classifier(self, network: Network, labelled: Examples, neighbours: int) -> Callable[[Tensor], Tensor]:
        """A function from images to labels, by which the network is judged."""

    def make_network(self, device: torch.device) -> Network:
        return Network(self.plan.model, self.make_head).on(device)

    def train(
        self,
        network: Network,
        examples: Examples,
        generator: torch.Generator,
        epochs: int | None = None,
        on_step: OnStep | None = None,
    ) -> Tensor:
        """Trains in place and returns the last loss. No step waits for the device."""
        training = self.plan.training
        optimizer = torch.optim.Adam(
            network.parameters(), training.learning_rate, weight_decay=training.weight_decay, fused=True
        )
        network.train()
        loss = torch.zeros(())
        epochs = training.epochs if epochs is None else epochs
        for batch in batches(len(examples), training.batch_size, epochs, generator, on_step):
            loss = self.loss(network, examples[batch], generator)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.detach()
