"""What a task is, and the one honest training loop."""

import fnmatch
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fssl_common import registry
from fssl_common.data.images import DataSet, Examples
from fssl_common.errors import SettingsError, unknown_name
from fssl_common.models.evaluation import knn_classifier
from fssl_common.models.files import load_into
from fssl_common.models.lora import is_adapter
from fssl_common.models.network import Network, Sharing, build_network
from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_common.runtime.seeds import derive_seed
from fssl_common.settings.plan import Plan, TaskChoice, Training
from fssl_common.settings.plugins import Plugin
from fssl_common.tasks.batches import OnStep, shuffled

LAST_RATE = 0.1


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

    def head_for(self, network: Network) -> nn.Module:
        """In place of `make_head`, for a head that depends on more of the encoder than its length."""
        return self.make_head(network.features)

    def optimizer(self, parameters: Iterable[Any], learning_rate: float) -> torch.optim.Optimizer:
        """A new one for each round. `parameters` are as PyTorch's optimizers take them."""
        kind = torch.optim.AdamW if self.plan.training.adamw else torch.optim.Adam
        return kind(parameters, learning_rate, weight_decay=self.plan.training.weight_decay, fused=True)

    def relative_rate(self, name: str) -> float:
        """Multiplies the learning rate of the parameter with this name."""
        return 1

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
            network = build_network(self.plan.model)
            network.head = self.head_for(network)
        network.on(device).declare(self._sharing).use_precision(self.plan.precision)
        for pattern in self.plan.model.frozen or ():
            if not fnmatch.filter(names := network.encoder.state_dict(), pattern):
                raise unknown_name("tensor in model.frozen", pattern, names)
        if all(network.sharing[name] != "shared" for name, _ in network.named_parameters()):
            raise SettingsError(f"Under {self.plan.task.name}, the model has no parameter that is trained and shared.")
        return network

    def _sharing(self, name: str) -> Sharing:
        model = self.plan.model
        statistics = ("*running_mean", "*running_var", "*num_batches_tracked") if model.frozen_statistics else ()
        frozen = any(fnmatch.fnmatchcase(name, f"encoder.{each}") for each in (*(model.frozen or ()), *statistics))
        beside_adapters = bool(model.lora) and name.startswith("encoder.") and not is_adapter(name)
        return "frozen" if frozen or beside_adapters else self.sharing(name)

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
        round_number: int | None = None,
    ) -> Tensor:
        """Trains in place and returns the mean loss. No step waits for the device."""
        training = self.plan.training
        trained = nn.ModuleList([network] if network.local is None else [network, network.local]).train()
        encoder = list(network.encoder_parameters().values())
        in_encoder = set(encoder)
        others = [tensor for tensor in trained.parameters() if tensor.requires_grad and tensor not in in_encoder]
        head_only = bool(others) and round_number is not None and round_number <= (training.head_rounds or 0)
        wanted, names = others if head_only else encoder + others, {t: n for n, t in network.named_parameters()}
        encoder_rate = encoder_rate_of(training, network)
        by_rate: dict[float, list[Tensor]] = defaultdict(list)
        for tensor in wanted:
            rate = encoder_rate if tensor in in_encoder else training.head_learning_rate or training.learning_rate
            by_rate[rate * self.relative_rate(names.get(tensor, "local"))].append(tensor)
        groups = [{"params": tensors, "lr": rate} for rate, tensors in by_rate.items()]
        # A task's own optimizer may set other rates, which a group's would overrule.
        optimizer = self.optimizer(
            wanted if list(by_rate) == [training.learning_rate] else groups, training.learning_rate
        )
        rates = [group["lr"] for group in optimizer.param_groups]
        total, step = torch.zeros((), device=network.device), 0
        for step, batch in enumerate(self.batches(examples, generator, epochs, on_step), 1):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * rate_factor(training, round_number or 1, step)
            loss = self.loss(network, batch, generator)
            total += loss.detach().reshape(())
            optimizer.zero_grad()
            loss.backward(inputs=wanted)
            optimizer.step()
            with torch.no_grad():
                self.after_step(network)
        return total / max(1, step)


def encoder_rate_of(training: Training, network: Network) -> float:
    """Adam's steps are as long as its rate, and some published weights are sixteen times as large as others."""
    if not training.relative_learning_rate:
        return training.learning_rate
    matrices = (t.detach() for name, t in network.encoder.named_parameters() if t.ndim > 1 and not is_adapter(name))
    usual = float(torch.stack([matrix.square().mean().sqrt() for matrix in matrices]).median())
    return float(f"{training.relative_learning_rate * usual:.0e}")  # Rounded, so that it stays from round to round.


def rate_factor(training: Training, round_number: int, step: int) -> float:
    """Both count from 1."""
    along = min(1, (round_number - 1) / training.decay_rounds) if training.decay_rounds else 0
    return min(1, step / (training.warmup_steps or 1)) * (1 - (1 - LAST_RATE) * (1 - math.cos(math.pi * along)) / 2)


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
