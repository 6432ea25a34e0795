"""Plain classification, on the images as they are, and loading what it trained."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn
from torch.nn import functional

from fssl_common.data.images import UNLABELLED, DataSet, Examples, class_key
from fssl_common.errors import DataError, SettingsError
from fssl_common.models.checkpoints import weights_file
from fssl_common.models.files import load_into, read_plan
from fssl_common.models.network import Network
from fssl_common.settings.base import validate
from fssl_common.settings.plan import Plan, TaskChoice
from fssl_common.tasks.base import Task, task_of

log = logging.getLogger(__name__)

MOMENTUM = 0.9
MAX_CLASSES = 10_000
CLASSES_IN_A_MESSAGE = 20


class Supervised(Task):
    """Trains a classifier: one linear layer on the encoder, with cross-entropy and SGD."""

    uses_labels: ClassVar[bool] = True

    classes: tuple[str, ...] = Field(default=(), max_length=MAX_CLASSES)
    """Their names, in the order of the outputs; N stands for 0 to N - 1. By default those of the server's data."""

    @field_validator("classes", mode="before")
    @classmethod
    def _counted(cls, classes: Any) -> Any:
        if isinstance(classes, str):
            raise ValueError('Give a count, or a list such as ["cat","dog"], in quotes for the shell.')
        return list(range(min(classes, MAX_CLASSES + 1))) if isinstance(classes, int) else classes

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes

    def settle(self, classes_in_data: Callable[[], Sequence[str]]) -> Self:
        classes = self.classes or classes_in_data()
        if len(classes) < 2 or len(set(map(class_key, classes))) < len(classes):
            raise SettingsError(
                'The supervised task needs two or more distinct classes. Name them, as in task.classes=["cat","dog"], '
                "or give data with a folder for each."
            )
        return validate(type(self), self.model_dump() | {"classes": classes}, "task.")

    def adopt(self, data: DataSet) -> DataSet:
        """Labels go by name, so that a site which lacks some classes means the same by the others."""
        classes = self.classes
        if strangers := data.classes_outside(classes):
            listing = ", ".join(classes[:CLASSES_IN_A_MESSAGE]) + ", ..." * (len(classes) > CLASSES_IN_A_MESSAGE)
            raise DataError(f"{data.name} has the class {strangers[0]!r}, which is not in task.classes: {listing}.")
        renamed = data.with_classes(classes)
        train = renamed.train.labelled()
        if not len(train):
            raise DataError(f"The supervised task needs labels, but {data.name} has no class folders or `y`.")
        if len(train) < len(data.train):
            log.warning("Leaving out %d images of %s that have no class.", len(data.train) - len(train), data.name)
        return dataclasses.replace(renamed, train=train)

    def can_train_on(self, labels: Tensor) -> Tensor:
        return labels != UNLABELLED

    def make_head(self, features: int) -> nn.Module:
        return nn.Linear(features, len(self.classes))

    @torch.no_grad()
    def start_from(self, network: Network, path: Path) -> None:
        """An output is taken over by its class's name. The others start afresh."""
        fresh = copy.deepcopy(network.head)
        load_into(network, path)
        network.head = fresh
        names: Sequence[str] = ()
        with contextlib.suppress(DataError):  # Published weights do not name their classes.
            saved, names = load_classifier(weights_file(path))
        rows = {class_key(name): row for row, name in enumerate(names)}
        for place, key in enumerate(map(class_key, self.classes)):
            if key in rows:
                for ours, theirs in zip(fresh.parameters(), saved.head.parameters(), strict=True):
                    ours[place] = theirs[rows[key]]

    def optimizer(self, parameters: Iterable[Any], learning_rate: float) -> torch.optim.Optimizer:
        if self.plan.training.adamw:
            return super().optimizer(parameters, learning_rate)
        decay = self.plan.training.weight_decay
        return torch.optim.SGD(parameters, learning_rate, MOMENTUM, weight_decay=decay, fused=True)

    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor:
        with network.training_precision():
            logits = network.head(network(batch.images))
        return functional.cross_entropy(logits.float(), batch.labels)

    def classifier(self, network: Network, labelled: Examples, neighbours: int) -> Callable[[Tensor], Tensor]:
        return lambda images: predictions(network, images).cpu()


@torch.no_grad()
def predictions(network: Network, images: Tensor) -> Tensor:
    logits: Tensor = network.head(network.embed(images))
    return logits.argmax(1)


def load_classifier(path: str | Path) -> tuple[Network, tuple[str, ...]]:
    """The model in a file of the supervised task, in eval mode on the CPU, and the names of its outputs."""
    plan = read_plan(Path(path))
    if "classes" not in plan.task.own:
        raise DataError(f"{path} was trained with {plan.task.name}, so it has no label layer.")
    task = task_of(
        Plan(
            model=plan.model,
            task=TaskChoice.model_validate({"name": "supervised", "classes": plan.task.own["classes"]}),
        )
    )
    network = task.make_network(torch.device("cpu"))
    load_into(network, Path(path))
    return network.eval(), task.class_names
