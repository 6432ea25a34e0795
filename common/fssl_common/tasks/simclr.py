import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fssl_common.data.images import Examples
from fssl_common.models.network import Network
from fssl_common.runtime.devices import mixed_precision
from fssl_common.settings.plan import Augmentation
from fssl_common.tasks.augment import augment
from fssl_common.tasks.base import Task


def contrastive_loss(projections: Tensor, temperature: float) -> Tensor:
    """NT-Xent on (2N, D), where rows i and i + N are views of one image."""
    unit = functional.normalize(projections.float())
    logits = (unit @ unit.T / temperature).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(unit), device=unit.device).roll(len(unit) // 2)
    return functional.cross_entropy(logits, partners)


class SimCLR(Task):
    """Two views of an image should embed alike, and unlike the rest of the batch (Chen et al., 2020)."""

    temperature: PositiveFloat = 0.5
    """Of the contrastive loss."""
    head_width: int = Field(default=128, ge=1, le=8192)
    """The hidden layer of the projection head."""
    projection_size: int = Field(default=64, ge=1, le=8192)
    """The output of the projection head."""
    augmentation: Augmentation = Augmentation()

    def make_head(self, features: int) -> nn.Module:
        return nn.Sequential(
            nn.Linear(features, self.head_width, bias=False),
            nn.BatchNorm1d(self.head_width),
            nn.ReLU(inplace=True),
            nn.Linear(self.head_width, self.projection_size),
        )

    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor:
        views = augment(batch.images.repeat(2, 1, 1, 1), self.augmentation, generator)
        with mixed_precision(network.device):
            projections = network.head(network(views))
        return contrastive_loss(projections, self.temperature)
