"""What a task is, and the one honest training loop."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from fssl_common import registry
from fssl_common.data.images import DataSet, Examples
from fssl_common.errors import SettingsError
from fssl_common.models.evaluation import knn_classifier
from fssl_common.models.files import load_into
from fssl_common.models.network import Network, Sharing, build_network
from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_common.runtime.seeds import derive_seed
from fssl_common.settings.plan import Plan, TaskChoice
from fssl_common.settings.plugins import Plugin
from fssl_common.tasks.batches import OnStep, shuffled


class Task(Plugin):
    """What the clients train for. Its fields are its settings, as in `--set task.noise=0.2`.

    A task needs only `loss`. It may also override `make_head`, `optimizer`, `make_local`, `after_step` and `sharing`.
    It holds no state itself: what must outlast a step belongs in the module that `make_local` returns.

    Raises:
        SettingsError: A setting is unknown or out of range, when a run starts.

    Example:
        >>> import fssl, torch
        >>> class Turns(fssl.Task):
        ...     '''Tells upright pictures from those that are upside down.'''
        ...     def make_head(self, features):
        ...         return torch.nn.Linear(features, 2)
        ...     def loss(self, network, batch, generator):
        ...         logits = network.head(network(torch.cat([batch.images, batch.images.flip(2)])))
        ...         turned = torch.arange(2, device=network.device).repeat_interleave(len(batch))
        ...         return torch.nn.functional.cross_entropy(logits, turned)
        >>> fssl.run("quick", out="runs/turns", task=Turns(), defense="fedavg").rounds
        2
    """

    min_images: ClassVar[int] = 2
    uses_labels: ClassVar[bool] = False

    _plan: Plan

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def class_names(self) -> tuple[str, ...]:
        """Of the head's outputs, where the head is one linear layer with an output for each class."""
        return ()

    @abstractmethod
    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor:
        """Of one batch, whose images are uint8. Draw random numbers from `generator`, so that runs repeat."""

    def make_head(self, features: int) -> nn.Module:
        """What sits on the encoder in training. `features` is the length of an embedding."""
        return nn.Identity()

    def optimizer(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> torch.optim.Optimizer:
        """A new one for each round."""
        return torch.optim.Adam(parameters, learning_rate, weight_decay=self.plan.training.weight_decay, fused=True)

    def make_local(self, network: Network) -> nn.Module | None:
        """What stays at a client from round to round, as `network.local`: a momentum encoder, or a queue."""
        return None

    def after_step(self, network: Network) -> None:
        """Called without gradients after each step of the optimizer."""

    def sharing(self, name: str) -> Sharing:
        """Of a tensor in the state dict. Nobody trains a `frozen` one, and each client keeps its own `local` one."""
        return "shared"

    def settle(self, classes_in_data: Callable[[], Sequence[str]]) -> Self:
        """With what the task takes from the data where its settings leave it open."""
        return self

    def adopt(self, data: DataSet) -> DataSet:
        """The data as this task can train and be judged on it."""
        return data

    def can_train_on(self, labels: Tensor) -> Tensor:
        """A flag for each image."""
        return torch.ones_like(labels, dtype=torch.bool)

    def require_label_layer(self, needer: str) -> None:
        if not self.uses_labels:
            raise SettingsError(
                f"{needer} needs a label layer, and the task {self.plan.task.name} has none. Set task=supervised."
            )

    def classifier(self, network: Network, labelled: Examples, neighbours: int) -> Callable[[Tensor], Tensor]:
        """A function from images to labels, by which the network is judged."""
        return knn_classifier(network, labelled, neighbours)

    def start_from(self, network: Network, path: Path) -> None:
        load_into(network, path)

    def make_network(self, device: torch.device) -> Network:
        """With the run's first weights."""
        with devices.seeded_layers(derive_seed(self.plan.seed, "first model")):
            network = build_network(self.plan.model, self.make_head).on(device).declare(self.sharing)
        if all(network.sharing[name] != "shared" for name, _ in network.named_parameters()):
            raise SettingsError(f"Under {self.plan.task.name}, the model has no parameter that is trained and shared.")
        return network

    def begin(self, network: Network, weights: Weights) -> None:
        """Readies the network to train from these weights, with a new local state."""
        network.load_state_dict(weights)
        vars(network)["local"] = None
        with devices.seeded_layers(derive_seed(self.plan.seed, "local state")):
            local = self.make_local(network)
        # Past nn.Module's own assignment, which would put it into the state dict.
        vars(network)["local"] = None if local is None else local.to(network.device)

    def batches(
        self, examples: Examples, generator: torch.Generator, epochs: int | None = None, on_step: OnStep | None = None
    ) -> Iterator[Examples]:
        """A round's worth, by the plan's epochs, batch size and cap on the steps."""
        training = self.plan.training
        epochs = training.epochs if epochs is None else epochs
        return shuffled(
            examples.in_batches, len(examples), training.batch_size, epochs, generator, on_step, training.max_steps
        )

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
        trained = nn.ModuleList([network] if network.local is None else [network, network.local]).train()
        optimizer = self.optimizer([p for p in trained.parameters() if p.requires_grad], training.learning_rate)
        loss = torch.zeros(())
        for batch in self.batches(examples, generator, epochs, on_step):
            loss = self.loss(network, batch, generator)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            with torch.no_grad():
                self.after_step(network)
        return loss.detach()


def task_of(plan: Plan) -> Task:
    task = plan.task.make(Task)  # type: ignore[type-abstract]
    task._plan = plan
    return task


def settled(plan: Plan, classes_in_data: Callable[[], Sequence[str]]) -> Plan:
    """As clients get it: with all of the task's settings, and with bare names in place of files."""
    task = task_of(plan).settle(classes_in_data)
    registry.load("encoder", plan.model.encoder)
    choice = TaskChoice(name=registry.bare(plan.task.name), **task.model_dump(mode="json"))
    model = plan.model.model_copy(update={"encoder": registry.bare(plan.model.encoder)})
    return plan.model_copy(update={"task": choice, "model": model})
