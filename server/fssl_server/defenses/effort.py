"""How much work the searches and the repair put into a round."""

import math

from fssl_common.models.network import Network

# Parameters. A smaller encoder is cheap enough to get more.
FULL_SIZE = 2_500_000
MOST = 3


def usual_effort(network: Network) -> float:
    return min(MOST, max(1, math.sqrt(FULL_SIZE / sum(tensor.numel() for tensor in network.encoder.parameters()))))
