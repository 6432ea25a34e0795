import itertools
import math

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fssl_common.data.images import Examples
from fssl_common.models.network import Network
from fssl_common.settings.plan import Share
from fssl_common.tasks.augment import augment
from fssl_common.tasks.batches import OnStep
from fssl_common.tasks.two_views import Follower, TwoViews, follow, project


def queue_loss(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """InfoNCE on unit vectors: each query should pick its own key out from those in the queue."""
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], 1) / temperature
    return -logits.log_softmax(1)[:, 0].mean()


class _Local(Follower):
    queue: Tensor
    newest_keys: Tensor

    def __init__(self, network: Network, length: int, width: int) -> None:
        super().__init__(network)
        self.register_buffer("queue", functional.normalize(torch.randn(length, width)))

    def keys(self, views: Tensor, generator: torch.Generator) -> Tensor:
        """In shuffled halves, or BatchNorm's statistics would tell the query which key is of its own batch."""
        order = torch.randperm(len(views), generator=generator, device=views.device)
        halves = views[order].tensor_split(min(2, len(views) // 2))
        keys = torch.cat([project(self.target, half, self.target.head) for half in halves])
        return functional.normalize(keys[order.argsort()])

    def enqueue(self, keys: Tensor) -> None:
        self.queue = torch.cat([keys, self.queue])[: len(self.queue)]


class MoCo(TwoViews):
    """Tells an image's other view from a queue of earlier images, as a slow copy embeds them (He et al., 2020)."""

    temperature: PositiveFloat = 0.2
    """Of the contrastive loss."""
    momentum: Share = 0.99
    """The share of that copy which stays in each step."""
    queue_length: int = Field(default=1024, ge=1, le=262_144)
    """The queue holds embeddings of a client's images, and never leaves the client."""

    def make_local(self, network: Network) -> nn.Module:
        return _Local(network, self.queue_length, self.projection_size)

    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor:
        local = _local(network)
        first, second = self.views(batch, generator).chunk(2)
        local.newest_keys = local.keys(second, generator)
        queries = functional.normalize(project(network, first, network.head))
        return queue_loss(queries, local.newest_keys, local.queue, self.temperature)

    def after_step(self, network: Network) -> None:
        local = _local(network)
        follow(local.target, network, self.momentum)
        local.enqueue(local.newest_keys)

    def train(
        self,
        network: Network,
        examples: Examples,
        generator: torch.Generator,
        epochs: int | None = None,
        on_step: OnStep | None = None,
        round_number: int | None = None,
    ) -> Tensor:
        local = _local(network).train()
        if round_number is not None and local.catch_up(network, round_number):
            # Keys of an older model would be too easy to tell from the right one.
            steps = math.ceil(self.queue_length / self.plan.training.batch_size)
            for batch in itertools.islice(self.batches(examples, generator, epochs=1), steps):
                local.enqueue(local.keys(augment(batch.images, self.augmentation, generator), generator))
        return super().train(network, examples, generator, epochs, on_step, round_number)


def _local(network: Network) -> _Local:
    assert isinstance(network.local, _Local), "Task.begin readies a network for training"
    return network.local
