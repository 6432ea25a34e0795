"""SimCLR (Chen et al., 2020): two views of an image should embed alike, and unlike the rest of the batch."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fssl_common.data.images import Examples
from fssl_common.models.evaluation import knn_classifier
from fssl_common.models.network import Network
from fssl_common.runtime.devices import mixed_precision
from fssl_common.tasks.augment import augment
from fssl_common.tasks.base import Task


def contrastive_loss(projections: Tensor, temperature: float) -> Tensor:
    """NT-Xent on (2N, D), where rows i and i + N are views of one image."""
    unit = functional.normalize(projections.float())
    logits = (unit @ unit.T / temperature).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(unit), device=unit.device).roll(len(unit) // 2)
    return functional.cross_entropy(logits, partners)


class SimCLR(Task):
    min_images = 2  # One image has nothing to be contrasted with.

    def make_head(self, features: int) -> nn.Module:
        width = self.plan.task.head_width
        return nn.Sequential(
            nn.Linear(features, width, bias=False),
            nn.BatchNorm1d(width),
            nn.ReLU(inplace=True),
            nn.Linear(width, self.plan.task.projection_size),
        )

    def optimizer(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, learning_rate, weight_decay=self.plan.training.weight_decay, fused=True)

    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor:
        views = augment(batch.images.repeat(2, 1, 1, 1), self.plan.task.augmentation, generator)
        with mixed_precision(network.device):
            projections = network.head(network(views))
        return contrastive_loss(projections, self.plan.task.temperature)

    def classifier(self, network: Network, labelled: Examples, neighbours: int) -> Callable[[Tensor], Tensor]:
        return knn_classifier(network, labelled, neighbours)
