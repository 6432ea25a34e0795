"""What the tasks share that compare two views of each image."""

import copy

import torch
from pydantic import Field
from torch import Tensor, nn

from fssl_common.data.images import Examples
from fssl_common.models.network import Network
from fssl_common.settings.plan import Augmentation
from fssl_common.tasks.augment import augment
from fssl_common.tasks.base import Task


class TwoViews(Task):
    head_width: int = Field(default=128, ge=1, le=8192)
    """The hidden layer of the projection head."""
    projection_size: int = Field(default=64, ge=1, le=8192)
    """The output of the projection head."""
    augmentation: Augmentation = Augmentation()

    def make_head(self, features: int) -> nn.Module:
        return self.perceptron(features)

    def perceptron(self, inputs: int) -> nn.Sequential:
        return nn.Sequential(
            nn.Linear(inputs, self.head_width, bias=False),
            nn.BatchNorm1d(self.head_width),
            nn.ReLU(inplace=True),
            nn.Linear(self.head_width, self.projection_size),
        )

    def views(self, batch: Examples, generator: torch.Generator) -> Tensor:
        """(2N, 3, H, W), where rows i and i + N show one image."""
        return augment(batch.images.repeat(2, 1, 1, 1), self.augmentation, generator)


def project(network: Network, views: Tensor, head: nn.Module) -> Tensor:
    with network.training_precision():
        projections: Tensor = head(network(views))
    return projections.float()


class Follower(nn.Module):
    """A client's slowly following copy of the model."""

    last_round: Tensor

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.target = follower_of(network)
        self.register_buffer("last_round", torch.tensor(-1))

    def catch_up(self, network: Network, round_number: int) -> bool:
        """After a round that the client missed, the copy would pull the model back. So it starts anew, and says so."""
        if missed := int(self.last_round) != round_number - 1:
            self.target.load_state_dict(network.state_dict())
        self.last_round.fill_(round_number)
        return missed


def follower_of(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


def follow(follower: nn.Module, leader: nn.Module, momentum: float) -> None:
    """Moves its parameters a little towards the leader's: an exponential moving average."""
    torch._foreach_lerp_(list(follower.parameters()), list(leader.parameters()), 1 - momentum)
