"""Keeping an update within the norm that honest updates seem to have."""

import torch
from torch import Tensor

from fssl_client.memory import Memory
from fssl_common.models.network import Network

GLOBAL_MODEL = "global-model"


class Update:
    """The change of a network's parameters from now on."""

    def __init__(self, network: Network) -> None:
        self._now = dict(network.named_parameters())
        self._start = {name: parameter.detach().clone() for name, parameter in self._now.items()}

    @torch.no_grad()
    def norm(self) -> Tensor:
        norm: Tensor = torch.stack([(now - self._start[name]).norm() for name, now in self._now.items()]).norm()
        return norm

    @torch.no_grad()
    def scale(self, factor: Tensor | float) -> None:
        """Statistics are left alone: scaled, a variance could turn negative."""
        for name, now in self._now.items():
            now.copy_(self._start[name].lerp(now, factor))

    def shrink_to(self, bound: float) -> None:
        self.scale(bound / self.norm().clamp(min=bound))


def last_global_step(network: Network, memory: Memory, round_number: int) -> float | None:
    """How far the global model's parameters have moved since this client last saw it, if it has."""
    now = {name: parameter.detach().to("cpu", copy=True) for name, parameter in network.named_parameters()}
    before = memory.before(round_number, GLOBAL_MODEL)
    memory.keep_for(round_number, GLOBAL_MODEL, now)
    return float(torch.stack([(now[name] - before[name]).norm() for name in now]).norm()) if before else None
