from collections import OrderedDict

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fssl_common.data.images import Examples
from fssl_common.models.network import Network
from fssl_common.tasks.two_views import TwoViews, project


def prediction_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """2 - 2 cos between each view's prediction and the other view's target, which gets no gradient."""
    return 2 - 2 * functional.cosine_similarity(predictions, targets.detach().roll(len(targets) // 2, 0)).mean()


class Predicting(TwoViews):
    """With no negatives, a projector that learns freely keeps a few easy features, and the encoder learns no more."""

    projector_rate: PositiveFloat = 0.05
    """Multiplies the learning rate in the head's first part."""
    predictor_rate: PositiveFloat = 10
    """Multiplies it in the head's second part."""

    def relative_rate(self, name: str) -> float:
        parts = {"head.projector.": self.projector_rate, "head.predictor.": self.predictor_rate}
        return next((rate for part, rate in parts.items() if name.startswith(part)), 1)


class SimSiam(Predicting):
    """One view's projection is predicted from the other's, with no negatives (Chen and He, 2021)."""

    def make_head(self, features: int) -> nn.Module:
        projector = self.perceptron(features).append(nn.BatchNorm1d(self.projection_size, affine=False))
        return nn.Sequential(OrderedDict(projector=projector, predictor=self.perceptron(self.projection_size)))

    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor:
        projector, predictor = network.head.children()
        projections = project(network, self.views(batch, generator), projector)
        return prediction_loss(predictor(projections), projections)
