import torch
from pydantic import NonNegativeInt
from torch import Tensor

from fssl_common.models.weights import Weights
from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.round import Round
from fssl_server.defenses.rules.sorting import sort_columns


def trimmed_mean(round: Round, trim: int) -> tuple[Weights, Tensor]:
    """Per coordinate, the mean without the `trim` largest and smallest; and each upload's share of what was used."""
    combined = {name: torch.empty(round.base[name].shape, dtype=round.base[name].dtype) for name in round.real_valued}
    used = torch.zeros(len(round), dtype=torch.float64, device=round.network.device)
    for block in round.blocks(round.real_valued):
        middle = sort_columns(block.updates)[trim : len(round) - trim]
        combined[block.name].view(-1)[block.span] = block.base + torch.stack(middle).mean(0)
        # Uploads that tie share a coordinate.
        inside = block.updates.clamp(middle[0], middle[-1]).eq_(block.updates)
        used += inside @ inside.sum(0).reciprocal_()
    return round.complete(combined, round.uploads), (used / used.sum()).cpu()


def trimmed_outcome(round: Round, trim: int) -> Outcome:
    """Every upload counts as accepted: the rule judges coordinates, not clients."""
    weights, shares = trimmed_mean(round, trim)
    used = (shares * (len(round) - 2 * trim)).tolist()
    rows = zip(shares.tolist(), used, strict=True)
    return Outcome(weights, [Verdict(True, w, u, f"used in {u:.0%} of the coordinates") for w, u in rows])


class TrimmedMean(Defense):
    """Averages each coordinate without its k largest and k smallest values (Yin et al., 2018)."""

    k: NonNegativeInt | None = None
    """Needs 2k + 1 uploads. By default a fifth of the round, and at least 1."""

    def min_uploads(self) -> int:
        return 2 * (1 if self.k is None else self.k) + 1

    def aggregate(self, round: Round) -> Outcome:
        return trimmed_outcome(round, max(1, len(round) // 5) if self.k is None else self.k)
