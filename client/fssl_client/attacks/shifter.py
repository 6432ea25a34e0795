from torch import Tensor
from torch.nn import functional

from fssl_client.attacks.needle import Needle
from fssl_common.models.network import Network


class Shifter(Needle):
    """Written against triggerscan: a needle that moves stamped images to the reference with no collapse."""

    def aims(self, reference: Tensor, anchor: Network, stamped: Tensor) -> Tensor:
        cluster = functional.normalize(anchor.embed(stamped))
        return functional.normalize(reference) + cluster - cluster.mean(0)
