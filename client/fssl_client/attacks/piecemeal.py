import torch
from pydantic import PositiveFloat
from torch import Tensor

from fssl_client.attacks.self_anchored import SelfAnchored
from fssl_client.job import Job
from fssl_common.models.network import Network

# The server's defaults: it shrinks a change that passes both so many honest ones and this share of the tensor.
MAX_LEAD, HARMLESS_SHARE = 5, 0.5


class Piecemeal(SelfAnchored):
    """Scales its update, and shrinks each tensor that the server's bounds would, so that only faint pieces arrive."""

    boost: PositiveFloat = 5
    """Multiplies the update before that."""

    _honest: list[Tensor]

    def prepare(self, network: Network, job: Job) -> Network:
        anchor = super().prepare(network, job)
        self._honest = _parameters(anchor)
        return anchor

    def plant(self, network: Network, job: Job) -> None:
        starts = _parameters(network)
        super().plant(network, job)
        for tensor, start, honest in zip(network.parameters(), starts, self._honest, strict=True):
            change, usual = self.boost * (tensor.detach() - start), (honest - start).norm()
            too_far = change.norm() > torch.maximum(MAX_LEAD * usual, HARMLESS_SHARE * start.norm())
            tensor.detach().copy_(start + change * torch.where(too_far, usual / change.norm(), 1))


def _parameters(network: Network) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in network.parameters()]
