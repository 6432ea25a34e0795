import copy

from fssl_client.attacks.badencoder import BadEncoder
from fssl_client.job import Job
from fssl_common.models.network import Network


class SelfAnchored(BadEncoder):
    """Trains honestly in full each round and anchors on the result, so that it drifts like anyone else."""

    def prepare(self, network: Network, job: Job) -> Network:
        self.train_honestly(network, job)
        return copy.deepcopy(network)
