import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fssl_server.defenses.base import Defense, Outcome, judge
from fssl_server.defenses.maths import ROUNDING, median, ranks
from fssl_server.defenses.round import Round


def similarity_sums(embeddings: Tensor) -> Tensor:
    """From (uploads, images, features) to d (images, uploads): d_i = sum over j != i of cos(f_i(x), f_j(x))."""
    unit = functional.normalize(embeddings, dim=2)
    return (unit * (unit.sum(0) - unit)).sum(2).T


class EmInspector(Defense):
    """Rejects uploads whose embeddings lie closest to everyone else's (Qian et al., 2024, Algorithm 1)."""

    boundary: Literal["mean-or-median", "mean"] = "mean-or-median"
    """The larger of the two, as in Algorithm 1, or the `mean` alone (Eq. 7)."""
    attacker_share: float | None = Field(default=None, ge=0, lt=0.5)
    """If it is known: each image flags the top share plus `margin`, and no boundary is used (Table VII)."""
    margin: float = Field(default=0.2, ge=0, le=0.5)
    """Added to `attacker_share`."""

    def min_images(self) -> int:
        return 1

    def min_uploads(self) -> int:
        return 3  # Two uploads always tie.

    def flags(self, d: Tensor) -> Tensor:
        if self.attacker_share is not None:
            return ranks(-d) < math.ceil((self.attacker_share + self.margin) * d.shape[1] - ROUNDING)
        b = d.mean(1) if self.boundary == "mean" else torch.maximum(d.mean(1), median(d, 1))
        return d >= b[:, None] - ROUNDING

    def aggregate(self, round: Round) -> Outcome:
        d = similarity_sums(round.embeddings)
        votes = self.flags(d)[d.amax(1) - d.amin(1) > ROUNDING]  # An image on which all uploads tie casts none.
        flagged = votes.sum(0)
        malicious_score = flagged - (len(votes) - flagged)
        reasons = [f"among the most alike on {count} of {len(votes)} images" for count in flagged.tolist()]
        return judge(round, round.shares(malicious_score <= 0), malicious_score, reasons)
