"""An attack is a trainer. This adds what all share: a schedule, a memory, and the update's modifiers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch

from fssl_client.job import Job, train_honestly
from fssl_client.memory import Memory
from fssl_client.settings import AttackSettings, ClientSettings
from fssl_client.triggers.patterns import planted_trigger
from fssl_common import registry
from fssl_common.data.images import DataSet
from fssl_common.errors import SettingsError
from fssl_common.models.network import Network
from fssl_common.models.weights import Weights
from fssl_common.settings.plan import Plan
from fssl_common.tasks import Task, task_of


class Attack(ABC):
    needs_target_images: ClassVar[bool] = False
    """If so, an experiment corrupts the clients that hold the most images of the target class."""
    references: ClassVar[int] = 1
    """How many images of the target class it aims at."""

    def __init__(self, client: ClientSettings, data: DataSet, plan: Plan) -> None:
        self.settings = client.attack
        self.trigger = planted_trigger(client.attack, client.id, plan.model.image_size)
        self.memory = Memory(client.state_dir)

    @classmethod  # noqa: B027
    def check_task(cls, task: Task) -> None:
        """Raises a SettingsError where the attack cannot work on this task."""

    @abstractmethod
    def plant(self, network: Network, job: Job) -> None:
        """Turns the global model into a backdoored one."""

    def __call__(self, network: Network, job: Job) -> None:
        if not self.settings.is_active(job.round):
            train_honestly(network, job)
            return
        start = [parameter.detach().clone() for parameter in network.parameters()]
        self.plant(network, job)
        self._scale_and_project(network, start)

    def remember(self, name: str, make: Callable[[], Weights]) -> Weights:
        """What `make` gave the first time, also after a restart if there is a state folder."""
        return self.memory.remember(name, make)

    @torch.no_grad()
    def _scale_and_project(self, network: Network, start: list[torch.Tensor]) -> None:
        """Statistics are left alone: scaled, a variance could turn negative."""
        factor = self.settings.scale
        pairs = list(zip(network.parameters(), start, strict=True))
        if bound := self.settings.norm_bound:
            norm = abs(factor) * float(torch.stack([(now - then).norm() for now, then in pairs]).norm())
            factor *= bound / max(norm, bound)
        if factor != 1:
            for now, then in pairs:
                now.copy_(then.lerp(now, factor))


class Episodes:
    """An attack for each episode, with one memory."""

    def __init__(self, attacks: list[Attack]) -> None:
        self._attacks = attacks
        for attack in attacks:
            attack.memory = attacks[0].memory

    def __call__(self, network: Network, job: Job) -> None:
        begun = [attack for attack in self._attacks if attack.settings.start <= job.round]
        (begun or self._attacks[:1])[-1](network, job)


def checked_kind(settings: AttackSettings, task: Task) -> type[Attack]:
    """The class of the named attack, if it can work with these settings on this task."""
    kind: type[Attack] = registry.load("attack", settings.name)
    kind.check_task(task)
    if settings.options and kind.__module__.startswith(f"{__package__}."):
        raise SettingsError(
            f"attack.options.{min(settings.options)} has no effect on {settings.name}. "
            "Options are for attacks from other packages."
        )
    return kind


def make_attack(client: ClientSettings, data: DataSet, plan: Plan) -> Attack | Episodes:
    kind = checked_kind(client.attack, task_of(plan))
    attacks = [kind(client.model_copy(update={"attack": part}), data, plan) for part in client.attack.by_episode()]
    return Episodes(attacks) if len(attacks) > 1 else attacks[0]
