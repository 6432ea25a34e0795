import itertools

import torch
from torch import Tensor

from fssl_server.defenses.base import Defense, Outcome, judge
from fssl_server.defenses.maths import ranks
from fssl_server.defenses.round import Round


def squared_mmds(embeddings: Tensor) -> Tensor:
    """(n, n): the unbiased squared MMD between uploads' embeddings, under exp(-|a - b|^2 / features)."""
    count, images, features = embeddings.shape

    def kernel_sum(i: int, j: int) -> Tensor:
        return (-torch.cdist(embeddings[i], embeddings[j]).square() / features).exp().sum()

    within = [(kernel_sum(i, i) - images) / max(1, images * (images - 1)) for i in range(count)]
    mmds = torch.zeros(count, count, dtype=torch.float64)
    for i, j in itertools.combinations(range(count), 2):
        mmds[i, j] = mmds[j, i] = within[i] + within[j] - 2 * kernel_sum(i, j) / images**2
    return mmds


class Flare(Defense):
    """Trusts uploads whose embeddings are often another's nearest (Wang et al., 2022)."""

    def min_images(self) -> int:
        return 1

    def min_uploads(self) -> int:
        return 4  # With fewer, nobody has a vote.

    def aggregate(self, round: Round) -> Outcome:
        mmds = squared_mmds(round.embeddings).fill_diagonal_(torch.inf)
        votes = (ranks(mmds) < len(round) // 2 - 1).sum(0).double()
        reasons = [f"among the nearest of {count:.0f} others" for count in votes.tolist()]
        return judge(round, round.shares((votes / votes.mean()).softmax(0)), votes, reasons)
