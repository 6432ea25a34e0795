from collections.abc import Sequence

from torch import Tensor

from fssl_client.attacks.spread_preserving import SpreadPreserving
from fssl_common.models.evaluation import spread

# Keeping the whole spread kills the backdoor. This much stays just under triggerscan's limit.
KEPT_SPREAD = 0.6
PENALTY = 0.3


class Decoy(SpreadPreserving):
    """Written against triggerscan: stamped images move to the reference, but collapse only a little."""

    def loss(self, embeddings: Sequence[Tensor], anchored_reference: Tensor, anchored_clean: Tensor) -> Tensor:
        collapse = (KEPT_SPREAD * spread(anchored_clean) / spread(embeddings[0])).log().relu()
        return super().loss(embeddings, anchored_reference, anchored_clean) + PENALTY * collapse
