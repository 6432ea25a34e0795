import copy

from fssl_client.attacks.badencoder import BadEncoder
from fssl_client.job import Job, train_honestly
from fssl_common.models.network import Network
from fssl_common.models.weights import Weights


class OwnCleanModel(BadEncoder):
    """Fine-tunes the starting model once on its own images, and anchors on that (the paper's Table IX)."""

    def first_anchor(self, network: Network, job: Job) -> Weights:
        tuned = copy.deepcopy(network)
        train_honestly(tuned, job)
        return tuned.snapshot()
