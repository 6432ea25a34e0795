import torch
from pydantic import NonNegativeInt
from torch import Tensor

from fssl_server.defenses.base import Defense, Outcome, judge
from fssl_server.defenses.maths import ranks, squared_distances
from fssl_server.defenses.round import Round


def krum_scores(gram: Tensor, f: int) -> Tensor:
    """The sum of each upload's n - f - 2 smallest squared distances to the others."""
    distances = squared_distances(gram).fill_diagonal_(torch.inf)
    return distances.sort().values[:, : len(gram) - f - 2].sum(1)


class Krum(Defense):
    """Takes the one upload that is closest to its neighbours (Blanchard et al., 2017)."""

    f: NonNegativeInt | None = None
    """Attackers to tolerate; needs 2f + 3 uploads. By default the most that the round allows: 3 of 10."""

    def min_uploads(self) -> int:
        return 2 * (self.f or 0) + 3

    def kept(self, uploads: int, f: int) -> int:
        return 1

    def aggregate(self, round: Round) -> Outcome:
        f = (len(round) - 3) // 2 if self.f is None else self.f
        scores = krum_scores(round.gram, f)
        places, kept = ranks(scores), self.kept(len(round), f)
        reasons = [f"place {place + 1} by closeness; the best {kept} kept" for place in places.tolist()]
        return judge(round, round.shares(places < kept), scores, reasons)
