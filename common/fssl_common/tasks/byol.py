from collections import OrderedDict

import torch
from pydantic import Field
from torch import Tensor, nn

from fssl_common.data.images import Examples
from fssl_common.models.network import Network
from fssl_common.settings.plan import Share
from fssl_common.tasks.batches import OnStep
from fssl_common.tasks.simsiam import Predicting, prediction_loss
from fssl_common.tasks.two_views import Follower, follow, follower_of, project


class _Local(Follower):
    scale: Tensor
    """FedEMA's lambda, or 0 until it is set."""

    def __init__(self, network: Network, keeps_own: bool) -> None:
        super().__init__(network)
        self.own = follower_of(network) if keeps_own else None
        self.register_buffer("scale", torch.zeros(()))


class Byol(Predicting):
    """Predicts what a slowly following copy of the model makes of the other view (Grill et al., 2020)."""

    momentum: Share = 0.9
    """The share of that copy which stays in each step. Each client keeps its own copy."""
    fedema: float | None = Field(default=None, gt=0, le=1)
    """A client starts a round with about this share of its own last model (FedEMA's tau; Zhuang et al., 2022)."""

    def make_head(self, features: int) -> nn.Module:
        parts = OrderedDict(projector=self.perceptron(features), predictor=self.perceptron(self.projection_size))
        return nn.Sequential(OrderedDict[str, nn.Module](parts))

    def make_local(self, network: Network) -> nn.Module:
        return _Local(network, keeps_own=self.fedema is not None)

    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor:
        views, target = self.views(batch, generator), _local(network).target
        targets = project(target, views, target.head.get_submodule("projector"))
        return prediction_loss(project(network, views, network.head), targets)

    def after_step(self, network: Network) -> None:
        follow(_local(network).target, network, self.momentum)

    def train(
        self,
        network: Network,
        examples: Examples,
        generator: torch.Generator,
        epochs: int | None = None,
        on_step: OnStep | None = None,
        round_number: int | None = None,
    ) -> Tensor:
        local = _local(network)
        if round_number is not None and not local.catch_up(network, round_number) and local.own is not None:
            self._blend(network, local, local.own)
        loss = super().train(network, examples, generator, epochs, on_step, round_number)
        if local.own is not None and round_number is not None:
            local.own.load_state_dict(network.state_dict())
        return loss

    @torch.no_grad()
    def _blend(self, network: Network, local: _Local, own: Network) -> None:
        """The further the global model has diverged from the client's own, the more of its own it keeps."""
        pairs = zip(network.encoder.parameters(), own.encoder.parameters(), strict=True)
        divergence = torch.stack([(theirs - ours).norm() for theirs, ours in pairs]).norm()
        if not local.scale and divergence:
            local.scale.copy_(self.fedema / divergence)
        follow(network, own, 1 - float((local.scale * divergence).clamp(max=1)))


def _local(network: Network) -> _Local:
    assert isinstance(network.local, _Local), "Task.begin readies a network for training"
    return network.local
