"""The symbiosis network (Huang, 2020): an attacker's own model lives on beside the global one."""

import logging
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from fssl_client.attacks.fields import GlobalPull
from fssl_client.job import Job
from fssl_client.memory import Memory
from fssl_common.errors import SettingsError
from fssl_common.models.network import Network
from fssl_common.models.weights import layout_mismatch

log = logging.getLogger(__name__)

OWN_MODEL = "own-model"


class Symbiont(Protocol):
    @property
    def p(self) -> GlobalPull: ...
    @property
    def distance_weight(self) -> float: ...
    @property
    def memory(self) -> Memory: ...


def success_rate(hits: Tensor) -> float:
    """With one hit and one miss added (Laplace's rule).

    A few dozen images often give exactly 0. The own model would then never learn of the global one, and its
    scaled update would undo every round since, the other attackers' backdoors included.
    """
    return (int(hits.sum()) + 1) / (len(hits) + 2)


class Symbiosis:
    """One round of it. It takes the global model in `network`, and leaves the attacker's own there."""

    def __init__(self, attack: Symbiont, network: Network, job: Job, hits: Callable[[], Tensor]) -> None:
        """`hits` flags the poisoned images on which the backdoor works in the global model."""
        self.p = success_rate(hits()) if attack.p == "adaptive" else attack.p
        self._distance_weight = attack.distance_weight
        log.info("Round %d: p is %.2f.", job.round, self.p)
        self._network, self._memory, self._round = network, attack.memory, job.round
        self._global = _as_vector(network).detach()
        if own := attack.memory.before(job.round, OWN_MODEL):
            if problem := layout_mismatch(network.state_dict(), own):
                raise SettingsError(f"state_dir holds another federation's model: {problem}. Use a new one.")
            network.load_state_dict(own)

    def loss(self, class_loss: Tensor) -> Tensor:
        """Eq. 6, with the squared Euclidean distance between the two models' parameters."""
        distance = (_as_vector(self._network) - self._global).square().sum()
        return (1 - self.p) * class_loss + self.p * self._distance_weight * distance

    def keep(self) -> None:
        self._memory.keep_for(self._round, OWN_MODEL, self._network.snapshot())


def _as_vector(network: Network) -> Tensor:
    return torch.cat([parameter.flatten() for parameter in network.parameters()])
