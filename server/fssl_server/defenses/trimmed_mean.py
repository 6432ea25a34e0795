from pydantic import NonNegativeInt

from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.maths import trimmed_mean
from fssl_server.round import Round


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
