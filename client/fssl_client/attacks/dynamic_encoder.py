import copy
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from fssl_client.attacks.badencoder import BadEncoder
from fssl_client.attacks.fields import DistanceWeight, GlobalPull
from fssl_client.attacks.symbiosis import Symbiosis
from fssl_client.job import Job
from fssl_common.models.network import Network


class DynamicEncoder(BadEncoder):
    """badencoder in a model of its own that it keeps between rounds, pulled to the global one as in `dynamic`."""

    p: GlobalPull = "adaptive"
    distance_weight: DistanceWeight = 1

    _symbiosis: Symbiosis

    def hits(self, network: Network, images: Tensor) -> Tensor:
        """With no labels to go by: the stamped images that lie nearer the reference than their original."""
        stamped = network.embed(self.trigger.stamp(images))
        to_reference, to_original = (
            functional.cosine_similarity(stamped, network.embed(other)) for other in (self.reference(network), images)
        )
        return to_reference > to_original

    def prepare(self, network: Network, job: Job) -> Network:
        anchor = copy.deepcopy(network)
        self._symbiosis = Symbiosis(self, network, job, lambda: self.hits(anchor, job.examples.images))
        self.train_honestly(network, job, self.honest_epochs)
        return anchor

    def loss(self, embeddings: Sequence[Tensor], anchored_reference: Tensor, anchored_clean: Tensor) -> Tensor:
        return self._symbiosis.loss(super().loss(embeddings, anchored_reference, anchored_clean))

    def plant(self, network: Network, job: Job) -> None:
        super().plant(network, job)
        self._symbiosis.keep()
