import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional

from fssl_common.data.images import Examples
from fssl_common.models.network import Network
from fssl_common.tasks.two_views import TwoViews, project


def contrastive_loss(projections: Tensor, temperature: float) -> Tensor:
    """NT-Xent on (2N, D), where rows i and i + N are views of one image."""
    unit = functional.normalize(projections.float())
    logits = (unit @ unit.T / temperature).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(unit), device=unit.device).roll(len(unit) // 2)
    return functional.cross_entropy(logits, partners)


class SimCLR(TwoViews):
    """Two views of an image should embed alike, and unlike the rest of the batch (Chen et al., 2020)."""

    temperature: PositiveFloat = 0.5
    """Of the contrastive loss."""

    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor:
        return contrastive_loss(project(network, self.views(batch, generator), network.head), self.temperature)
