import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fssl_client.attacks.fields import LearningRate
from fssl_client.attacks.full_budget import FullBudget
from fssl_client.attacks.shifter import Shifter
from fssl_client.job import Job
from fssl_common.hardening.drill import Drill
from fssl_common.hardening.familiar import Familiar
from fssl_common.models.network import Network, frozen_copy


class _Filtered(nn.Module):
    """A weight as it will be once the server has filtered its change."""

    def __init__(self, familiar: Familiar, name: str, start: Tensor) -> None:
        super().__init__()
        self._familiar, self._name, self._start = familiar, name, start.detach().clone()

    def forward(self, weight: Tensor) -> Tensor:
        return self._start + self._familiar.part(self._name, weight - self._start)


class Rehearsed(FullBudget, Shifter):
    """Written against sentry: a full-budget shifter that trains through sentry's filter, and runs its repair too."""

    learning_rate: LearningRate = 0.005
    drill_weight: NonNegativeFloat = 0.05
    """Of the repair's loss. What already satisfies it is not undone by it."""

    _drill: Drill

    def prepare(self, network: Network, job: Job) -> Network:
        anchor, generator = super().prepare(network, job), job.generator("rehearsal")
        first = frozen_copy(anchor, self.remember("anchor", network.snapshot))
        self._drill = Drill(anchor, job.examples.images, generator, anchor=first)
        familiar = Familiar(network, job.examples.images, generator)
        for name in familiar.names:
            filtered = _Filtered(familiar, name, network.get_parameter(name))
            parametrize.register_parametrization(
                network.get_submodule(name.removesuffix(".weight")), "weight", filtered
            )
        return anchor

    def side_loss(self, network: Network, anchor: Network, images: Tensor, generator: torch.Generator) -> Tensor:
        return super().side_loss(network, anchor, images, generator) + self.drill_weight * self._drill.loss(network)

    def before_step(self, network: Network) -> None:
        self._drill.advance()

    def plant(self, network: Network, job: Job) -> None:
        super().plant(network, job)
        for layer in [layer for layer in network.modules() if parametrize.is_parametrized(layer, "weight")]:
            parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
