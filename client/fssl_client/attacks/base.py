"""An attack is a trainer. This adds what all share: a schedule, a memory, and the update's modifiers."""

from abc import abstractmethod
from collections.abc import Callable
from types import NoneType
from typing import TYPE_CHECKING, ClassVar

from pydantic import ConfigDict, Field
from torch import Tensor

from fssl_client.attacks.budget import Update
from fssl_client.attacks.references import References
from fssl_client.attacks.settings import AttackSettings
from fssl_client.job import Job, check_in_place, train_honestly
from fssl_client.memory import Memory
from fssl_client.settings import ClientSettings
from fssl_client.triggers.base import Trigger
from fssl_client.triggers.named import planted_trigger
from fssl_common import registry
from fssl_common.data.images import DataSet
from fssl_common.errors import SettingsError
from fssl_common.models.network import Network
from fssl_common.models.weights import Weights
from fssl_common.settings.plan import Plan
from fssl_common.settings.plugins import Plugin
from fssl_common.tasks import Task


class Attack(Plugin):
    """What a malicious client does in place of training. Its fields are its settings, as in `--set attack.epochs=3`.

    An attack implements `plant`. There it has `self.trigger`, `self.reference` and `self.remember`, and in
    `self.settings` the settings that all attacks share. It may override `setup` to look at the client's data first.

    Raises:
        SettingsError: A setting is unknown or out of range, when a run starts.

    Example:
        >>> import dataclasses, fssl
        >>> class StampAll(fssl.Attack):
        ...     '''Trains honestly, but on stamped images.'''
        ...     epochs: int = 1
        ...     def plant(self, network, job):
        ...         stamped = dataclasses.replace(job.examples, images=self.trigger.stamp(job.examples.images))
        ...         job.task.train(network, stamped, job.generator("training"), self.epochs)
        >>> fssl.run("quick", out="runs/stamp-all", attack=StampAll(epochs=2), defense="fedavg").tpr
        0.0
    """

    # A class attribute without an annotation is a constant, and no setting.
    model_config = ConfigDict(ignored_types=(int, float, str, tuple, list, dict, NoneType, Tensor))

    needs_target_images: ClassVar[bool] = False
    """If so, an experiment corrupts the clients that hold the most images of the target class."""
    references: ClassVar[int] = 1
    """How many images of the target class it aims at."""

    if TYPE_CHECKING:  # A client sets these. As plain annotations, they would be settings.
        settings: AttackSettings = Field(init=False)
        trigger: Trigger = Field(init=False)
        memory: Memory = Field(init=False)
        _references: References = Field(init=False)

    def check_task(self, task: Task) -> None:
        """Raises a SettingsError where the attack cannot work on this task."""

    def setup(self, data: DataSet, plan: Plan) -> None:
        """Called once, before the client joins."""

    @abstractmethod
    def plant(self, network: Network, job: Job) -> object:
        """Turns the global model, in place, into a backdoored one."""

    def __call__(self, network: Network, job: Job) -> None:
        if not self.settings.is_active(job.round):
            train_honestly(network, job)
            return
        update = Update(network)
        check_in_place(self.plant(network, job), network)
        factor = self.settings.scale
        if bound := self.settings.norm_bound:
            factor *= bound / max(abs(factor) * float(update.norm()), bound)
        if factor != 1:
            update.scale(factor)

    def reference(self, network: Network) -> Tensor:
        """Images of the target class, (N, 3, size, size). Unless a file gives them, the first model picks them."""
        return self._references.images(network)

    def remember(self, name: str, make: Callable[[], Weights]) -> Weights:
        """What `make` gave the first time, also after a restart if there is a state folder."""
        return self.memory.remember(name, make)


class Episodes:
    """An attack for each episode, with one memory."""

    def __init__(self, attacks: list[Attack]) -> None:
        self._attacks = attacks

    def __call__(self, network: Network, job: Job) -> None:
        begun = [attack for attack in self._attacks if attack.settings.start <= job.round]
        (begun or self._attacks[:1])[-1](network, job)


def checked_attack(settings: AttackSettings) -> Attack:
    """With its own settings, but not yet ready for a client."""
    attack = settings.make(Attack)  # type: ignore[type-abstract]
    if settings.options and registry.is_built_in(type(attack)):
        raise SettingsError(
            f"attack.options.{min(settings.options)} has no effect on {settings.name}. "
            "Options are for attacks of your own."
        )
    return attack


def make_attack(client: ClientSettings, data: DataSet, task: Task) -> Attack | Episodes:
    memory, attacks = Memory(client.state_dir), []
    for part in client.attack.by_episode():
        attacks.append(attack := checked_attack(part))
        attack.check_task(task)
        size = task.plan.model.image_size
        trigger = planted_trigger(part, part.trigger_part, client.id, size)
        references = References(part, data, size, attack.references, memory)
        vars(attack).update(settings=part, trigger=trigger, memory=memory, _references=references)
        attack.setup(data, task.plan)
    return Episodes(attacks) if len(attacks) > 1 else attacks[0]
