"""The one honest training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fssl_common.data.images import DataSet, Examples
from fssl_common.errors import SettingsError
from fssl_common.models.files import load_into
from fssl_common.models.network import Network
from fssl_common.settings.plan import Plan, TaskSettings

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
    uses_labels = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @classmethod
    def settle(cls, settings: TaskSettings, classes_in_data: Callable[[], Sequence[str]]) -> TaskSettings:
        if settings.classes:
            raise SettingsError(f"task.classes has no effect on {settings.name}. Add task.name=supervised.")
        return settings

    def adopt(self, data: DataSet) -> DataSet:
        """The data as this task can train and be judged on it."""
        return data

    def can_train_on(self, labels: Tensor) -> Tensor:
        """A flag for each image."""
        return torch.ones_like(labels, dtype=torch.bool)

    def require_label_layer(self, needer: str) -> None:
        """Passes where the head is one linear layer with an output for each class."""
        raise SettingsError(
            f"{needer} needs a label layer, and the task {self.plan.task.name} has none. Set task=supervised."
        )

    @abstractmethod
    def make_head(self, features: int) -> nn.Module: ...

    @abstractmethod
    def optimizer(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> torch.optim.Optimizer: ...

    @abstractmethod
    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor: ...

    @abstractmethod
    def classifier(self, network: Network, labelled: Examples, neighbours: int) -> Callable[[Tensor], Tensor]:
        """A function from images to labels, by which the network is judged."""

    def start_from(self, network: Network, path: Path) -> None:
        load_into(network, path)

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
        optimizer = self.optimizer(network.parameters(), training.learning_rate)
        network.train()
        loss = torch.zeros(())
        epochs = training.epochs if epochs is None else epochs
        for batch in batches(len(examples), training.batch_size, epochs, generator, on_step):
            loss = self.loss(network, examples[batch], generator)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.detach()
