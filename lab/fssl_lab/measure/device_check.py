"""A device's results against the CPU's, and how long a round takes on it. It uses random images."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fssl_common import registry
from fssl_common.data.images import Examples
from fssl_common.errors import FsslError, SettingsError
from fssl_common.runtime import devices
from fssl_common.settings.plan import Augmentation, Plan, TaskChoice
from fssl_common.tasks import settled, task_of
from fssl_common.tasks.augment import recolour, reframe
from fssl_lab.experiment.settings import Experiment
from fssl_server.defenses.aggregator import Aggregator
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.round import Upload
from fssl_server.rounds.own_images import make_inspector
from fssl_server.settings import DEFAULT_DEFENSE, Aggregation, DefenseChoice

CPU = torch.device("cpu")
CLASSES = [str(number) for number in range(10)]
# TF32 convolutions keep about three digits.
TOLERANCE = 0.01
# bfloat16's error grows with an encoder's depth, so the limit is a multiple of the error that it has on the CPU.
TRAINING_TOLERANCE = 3
# They draw random numbers on the device, and each kind of device draws others.
RANDOMIZED = ("fltrust", "sentry", "triggerscan")
COMPARED_IMAGES = 16
COMPARED_UPLOADS = 5


@dataclass(frozen=True)
class Comparison:
    what: str
    difference: float
    """The length of the difference, relative to the CPU's result."""
    limit: float = TOLERANCE

    @property
    def passed(self) -> bool:
        return self.difference <= self.limit


class DeviceCheck:
    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        self._experiment, self._device = experiment, device
        plan = Plan(**{key: getattr(experiment, key) for key in ("model", "task", "training", "precision")})
        self._task = task_of(settled(plan, lambda: CLASSES))
        self._generator = devices.generator(CPU, experiment.seed)
        self._base = self._task.make_network(CPU).snapshot()

    def comparisons(self) -> Iterator[Comparison]:
        few, views = self._examples(COMPARED_IMAGES), Augmentation()
        draws = torch.rand(14, len(few), generator=self._generator)

        def compare(what: str, work: Callable[[torch.device], Tensor]) -> Comparison:
            return Comparison(what, _difference(work(CPU), work(self._device)))

        def augmented(device: torch.device) -> Tensor:
            return recolour(
                reframe(few.images.to(device) / 255, views, draws[:8].to(device)), views, draws[8:].to(device)
            )

        def embedded(device: torch.device, training: bool = False, rounding: bool = False) -> Tensor:
            network = self._task.make_network(device)
            network.load_state_dict(self._base)
            if not training:
                return network.embed(few.images)
            network.trains_in_bfloat16 = rounding
            with network.training_precision():
                embeddings: Tensor = network.train()(few.images.to(device))
            return embeddings

        yield compare("augmented views", augmented)
        yield compare("embeddings", embedded)
        exact, rounded = (embedded(CPU, training=True, rounding=rounding) for rounding in (False, True))
        found = embedded(self._device, training=True, rounding=self._task.make_network(self._device).trains_in_bfloat16)
        limit = max(TOLERANCE, TRAINING_TOLERANCE * _difference(exact, rounded))
        yield Comparison("embeddings in training's precision", _difference(exact, found), limit)
        uploads = [self._perturbed(number) for number in range(COMPARED_UPLOADS)]
        yield from self._tasks(few)
        for name in self._defenses():
            yield compare(name, partial(self._step, name, uploads, few))

    def timings(self) -> Iterator[tuple[str, float]]:
        """After a warm-up, in which cuDNN tries its algorithms."""
        experiment, device = self._experiment, self._device
        count = experiment.images_per_client or experiment.data.partition.images or 2000
        examples = self._examples(count).to(device)

        def train(client: int, epochs: int | None = None) -> Upload:
            network = self._task.make_network(device)
            self._task.begin(network, self._base)
            loss = self._task.train(network, examples, devices.generator(device, client), epochs)
            if not loss.isfinite():
                raise FsslError(f"Training on {device} ends with a loss of {float(loss)}.")
            return Upload(str(client), network.snapshot())

        train(0, epochs=1)
        started = time.perf_counter()
        uploads = [train(client) for client in range(experiment.round_size)]
        training = f"training: {len(uploads)} clients, {count} images, {experiment.training.epochs} epochs"
        yield training, time.perf_counter() - started
        own = self._examples(experiment.inspection.images)
        for name in ("fedavg", "eminspector", DEFAULT_DEFENSE):
            aggregator = self._aggregator(name, own, device)
            aggregator.aggregate(1, self._base, uploads[:3])
            started = time.perf_counter()
            aggregator.aggregate(1, self._base, uploads)
            yield f"{name} on {len(own)} images, with the bounds and the health check", time.perf_counter() - started

    def _tasks(self, few: Examples) -> Iterator[Comparison]:
        """Each device draws other views, so a task is only checked to take a finite step."""
        for name in registry.registered("task"):
            plan = Plan(model=self._experiment.model, task=TaskChoice(name=name), precision=self._experiment.precision)
            task = task_of(settled(plan, lambda: CLASSES))
            try:
                network = task.make_network(self._device)
            except SettingsError:
                continue
            task.begin(network, network.snapshot())
            loss = task.train(network, few.to(self._device), devices.generator(self._device, 0), epochs=1)
            yield Comparison(f"a finite step of {name}", 0 if loss.isfinite() else math.inf)

    def _defenses(self) -> Iterator[str]:
        for name in registry.registered("defense"):
            try:
                make_defense(DefenseChoice(name=name)).check_task(self._task)
            except SettingsError:
                continue
            if name not in RANDOMIZED:
                yield name

    def _step(self, defense: str, uploads: list[Upload], own: Examples, device: torch.device) -> Tensor:
        weights = self._aggregator(defense, own, device).aggregate(1, self._base, uploads).weights
        return torch.cat([(weights[name] - tensor).flatten().float() for name, tensor in self._base.items()])

    def _aggregator(self, defense: str, own: Examples, device: torch.device) -> Aggregator:
        settings = Aggregation(defense=DefenseChoice(name=defense), stop_on_defense_error=True)
        return Aggregator(settings, make_defense(settings.defense), make_inspector(self._task, own, device, ""))

    def _examples(self, count: int) -> Examples:
        side, classes = self._task.plan.model.image_size, max(1, len(self._task.class_names))
        images = torch.randint(256, (count, 3, side, side), generator=self._generator, dtype=torch.uint8)
        return Examples(images, torch.arange(count) % classes)

    def _perturbed(self, number: int) -> Upload:
        """Each by another amount, so that no verdict hangs on rounding."""
        moved = {
            name: tensor * (1 + 0.05 * (number + 1) * torch.randn(tensor.shape, generator=self._generator))
            for name, tensor in self._base.items()
            if tensor.ndim > 1
        }
        return Upload(str(number), self._base | moved)


def _difference(expected: Tensor, found: Tensor) -> float:
    expected, found = (tensor.detach().cpu().double() for tensor in (expected, found))
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))
