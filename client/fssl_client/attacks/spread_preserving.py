from collections.abc import Sequence

from torch import Tensor

from fssl_client.attacks.self_anchored import SelfAnchored
from fssl_common.models.evaluation import spread


class SpreadPreserving(SelfAnchored):
    """Self-anchored, and keeps clean images as spread out as they were, which a backdoor tends to undo."""

    def loss(self, embeddings: Sequence[Tensor], anchored_reference: Tensor, anchored_clean: Tensor) -> Tensor:
        shrinkage = (spread(embeddings[-1]) - spread(anchored_clean)).abs()
        return super().loss(embeddings, anchored_reference, anchored_clean) + self.lambda2 * shrinkage
