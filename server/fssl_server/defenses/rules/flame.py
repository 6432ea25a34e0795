import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from fssl_server.defenses.base import Defense, Outcome
from fssl_server.defenses.maths import cosines, median
from fssl_server.defenses.round import Round
from fssl_server.defenses.rules.norm_clip import clipped_mean


def model_distances(products: Tensor) -> Tensor:
    """1 - cos(W_i, W_j), from the inner products of the updates and G."""
    with_base = products[:-1, -1]
    gram = products[:-1, :-1] + (with_base[:, None] + with_base[None]) + products[-1, -1]
    return (1 - cosines(gram)).fill_diagonal_(0)


def majority_cluster(distances: Tensor) -> Tensor:
    from sklearn.cluster import HDBSCAN

    clustering = HDBSCAN(
        min_cluster_size=len(distances) // 2 + 1,
        min_samples=1,
        metric="precomputed",
        allow_single_cluster=True,
        copy=True,
    )
    return torch.from_numpy(clustering.fit_predict(distances.numpy()) >= 0)


class Flame(Defense):
    """Keeps the majority cluster by cosine, clips to the median norm, and adds noise (Nguyen et al., 2022)."""

    noise: NonNegativeFloat = 0.001
    """The noise's standard deviation, as a share of the median update norm."""

    def min_uploads(self) -> int:
        return 3

    def aggregate(self, round: Round) -> Outcome:
        distances = model_distances(round.products)
        accepted = majority_cluster(distances)
        bound = float(median(round.norms))
        reasons = [f"{'in' if inside else 'outside'} the majority cluster" for inside in accepted.tolist()]
        outcome = clipped_mean(round, accepted, bound, median(distances), reasons)
        generator = torch.Generator().manual_seed(round.seed("flame"))
        for name in round.parameters:
            tensor = outcome.weights[name]
            tensor.add_(torch.randn(tensor.shape, generator=generator), alpha=self.noise * bound)
        return outcome
