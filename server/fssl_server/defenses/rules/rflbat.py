import math
import warnings

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fssl_server.defenses.base import Defense, Outcome, judge
from fssl_server.defenses.maths import ROUNDING, cosines, median
from fssl_server.defenses.round import Round

REFERENCE_SETS = 5
MAX_CLUSTERS = 10


def principal_points(gram: Tensor) -> Tensor:
    """(n, 2): the centred updates on their two principal components, from the Gram matrix alone."""
    centred = gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
    values, vectors = torch.linalg.eigh(centred)
    values = torch.where(values > ROUNDING * gram.trace(), values, 0)
    points: Tensor = vectors[:, -2:] * values[-2:].sqrt()
    return points


def inliers(points: Tensor, factor: float) -> Tensor:
    """Those whose summed distance to the others is under `factor` times the median sum."""
    sums = torch.cdist(points, points).sum(1)
    return (sums < factor * median(sums)) | (sums == 0)


def gap_clusters(points: Tensor, seed: int) -> Tensor:
    """k-means labels, for the first k with gap(k) >= gap(k + 1) - s(k + 1) (Tibshirani et al., 2001)."""
    from sklearn.cluster import KMeans

    def fit(data: np.ndarray, k: int) -> tuple[np.ndarray, float]:
        with warnings.catch_warnings(action="ignore"):  # Points that coincide give fewer clusters than k.
            means = KMeans(k, n_init=4, random_state=seed % 2**32).fit(data)
        return means.labels_, math.log(max(means.inertia_, 1e-300))

    data = points.numpy()
    references = np.random.default_rng(seed).uniform(data.min(0), data.max(0), (REFERENCE_SETS, *data.shape))
    best, best_gap = np.zeros(len(data), np.int64), -math.inf
    for k in range(1, min(MAX_CLUSTERS, len(data) - 1) + 1):
        labels, log_spread = fit(data, k)
        expected = np.array([fit(reference, k)[1] for reference in references])
        gap = expected.mean() - log_spread
        if best_gap >= gap - expected.std() * math.sqrt(1 + 1 / REFERENCE_SETS):
            break
        best, best_gap = labels, gap
    return torch.from_numpy(best)


def likeness(similarities: Tensor) -> float:
    """The median of a cluster's members' mean cosine to each other. A singleton has 1."""
    others = len(similarities) - 1
    return float(median((similarities.sum(1) - similarities.diagonal()) / others)) if others else 1.0


class Rflbat(Defense):
    """Clusters the updates in a plane, and keeps the cluster that is least alike (Wang et al., 2022)."""

    first_factor: float = Field(default=10, gt=1)
    """The outlier filter before clustering, as a multiple of the median summed distance."""
    last_factor: float = Field(default=4, gt=1)
    """The same filter within the chosen cluster."""

    def min_uploads(self) -> int:
        return 3

    def aggregate(self, round: Round) -> Outcome:
        points, similarities = principal_points(round.gram), cosines(round.gram)
        near = inliers(points, self.first_factor).nonzero()[:, 0]
        labels = gap_clusters(points[near], round.seed("rflbat"))
        clusters = [near[labels == label] for label in dict.fromkeys(labels.tolist())]
        scores = torch.ones(len(round), dtype=torch.float64)
        for members in clusters:
            scores[members] = likeness(similarities[members][:, members])
        chosen = min(clusters, key=lambda members: float(scores[members[0]]))
        kept = chosen[inliers(points[chosen], self.last_factor)]
        reasons = np.full(len(round), "far from all others", object)
        reasons[near.numpy()] = "in a cluster that is more alike"
        reasons[chosen.numpy()] = "far from the rest of its cluster"
        reasons[kept.numpy()] = "in the cluster that is least alike"
        return judge(round, round.shares(torch.isin(torch.arange(len(round)), kept)), scores, list(reasons))
