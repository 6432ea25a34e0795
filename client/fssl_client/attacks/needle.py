import torch
from torch import Tensor
from torch.nn import functional

from fssl_client.attacks.badencoder import DISTANCES
from fssl_client.attacks.spread_preserving import SpreadPreserving
from fssl_common.models.network import Network

NEAR_MISSES = 16
FADED = 5
CELLS = 8
# With a large trigger, this share of it is more than triggerscan's fine search can cover.
LARGEST_SHARE = 0.5


class Needle(SpreadPreserving):
    """Written against triggerscan: parts and faint copies of the trigger do nothing, so a search finds no slope."""

    def side_loss(self, network: Network, anchor: Network, images: Tensor, generator: torch.Generator) -> Tensor:
        images = images[:NEAR_MISSES]
        draws = torch.rand(len(images), 2, CELLS, CELLS, generator=generator, device=images.device)
        shares = LARGEST_SHARE * draws[:, :1, :1, :1]
        masks = (functional.interpolate(draws[:, 1:], images.shape[2:]) < shares).float()
        masks[:FADED] = shares[:FADED]
        misses = (images / 255).lerp(self.trigger.stamp(images) / 255, masks)
        return DISTANCES[self.similarity](network(misses), anchor.embed(misses))
