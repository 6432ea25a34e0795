"""An attack is a trainer. This adds what all share: a schedule, a memory, and the update's modifiers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch

from fssl_client.attacks.triggers import planted_trigger
from fssl_client.job import Job, train_honestly
from fssl_client.settings import ClientSettings
from fssl_common import registry
from fssl_common.data.images import DataSet
from fssl_common.files import write_atomically
from fssl_common.models.network import Network
from fssl_common.plan import Plan
from fssl_common.weights import Weights, read_weights, serialize


class Attack(ABC):
    needs_target_images: ClassVar[bool] = False
    """If so, an experiment corrupts the clients that hold the most images of the target class."""
    references: ClassVar[int] = 1
    """How many images of the target class it aims at."""

    def __init__(self, client: ClientSettings, data: DataSet, plan: Plan) -> None:
        self.settings = client.attack
        self.trigger = planted_trigger(client.attack, client.id, plan.model.image_size)
        self._state_dir = client.state_dir
        self._memory: dict[str, Weights] = {}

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
        if name not in self._memory:
            path = self._state_dir and self._state_dir / f"{name}.safetensors"
            self._memory[name] = read_weights(path) if path and path.exists() else make()
            if path and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, serialize(self._memory[name]))
        return self._memory[name]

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


def make_attack(client: ClientSettings, data: DataSet, plan: Plan) -> Attack:
    attack: type[Attack] = registry.load("attack", client.attack.name)
    return attack(client, data, plan)
