from fssl_server.defenses.base import Defense, Outcome
from fssl_server.defenses.round import Round
from fssl_server.defenses.rules.trimmed_mean import trimmed_outcome


class Median(Defense):
    """Takes each coordinate's median (Yin et al., 2018)."""

    def min_uploads(self) -> int:
        return 3

    def aggregate(self, round: Round) -> Outcome:
        return trimmed_outcome(round, (len(round) - 1) // 2)
