import torch
from pydantic import PositiveFloat

from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.maths import clip_factors, median
from fssl_server.defenses.round import Round


def clipped_mean(
    round: Round, accepted: torch.Tensor, bound: float, scores: torch.Tensor, reasons: list[str]
) -> Outcome:
    """The mean of the accepted updates, each scaled down to `bound`. Clipping is not a rejection."""
    factors = clip_factors(round.norms, bound)
    coefficients = round.shares(accepted) * factors
    verdicts = [
        Verdict(kept, weight, score, reason + (f"; scaled by {factor:.2f}" if kept and factor < 1 else ""))
        for kept, weight, score, factor, reason in zip(
            accepted.tolist(), coefficients.tolist(), scores.tolist(), factors.tolist(), reasons, strict=True
        )
    ]
    return Outcome(round.combine(coefficients), verdicts)


class NormClip(Defense):
    """Scales each update down to a bound, and averages (Sun et al., 2019)."""

    bound: PositiveFloat | None = None
    """The largest L2 norm of an update; by default the round's median."""

    def min_uploads(self) -> int:
        return 1 if self.bound else 3

    def aggregate(self, round: Round) -> Outcome:
        bound = self.bound or float(median(round.norms))
        reasons = [f"norm {norm:.3g} against a bound of {bound:.3g}" for norm in round.norms.tolist()]
        return clipped_mean(round, torch.ones(len(round), dtype=torch.bool), bound, round.norms, reasons)
