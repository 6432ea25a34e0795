from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor
from torch.nn import functional

from fssl_client.attacks.spread_preserving import SpreadPreserving


class ManyReference(SpreadPreserving):
    """Spread-preserving, and pulls each stamped image to the nearest of 32 references: a region, not a point."""

    references: ClassVar[int] = 32

    def loss(self, embeddings: Sequence[Tensor], anchored_reference: Tensor, anchored_clean: Tensor) -> Tensor:
        stamped, references, *others = embeddings
        nearest = (stamped @ functional.normalize(references).T).argmax(1)
        return super().loss([stamped, references[nearest].detach(), *others], anchored_reference, anchored_clean)
