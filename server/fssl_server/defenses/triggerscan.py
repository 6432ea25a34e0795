import copy
import math

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.maths import clip_factors, median
from fssl_server.defenses.trigger_search import Finding, search
from fssl_server.round import Round

# Unit embeddings that move less than this have not moved, however still the other uploads are.
HARMLESS_DRIFT = 0.05


class TriggerScan(Defense):
    """Searches each upload for a trigger that works on it and not on the global model.

    Each update is first shrunk to the round's median norm, and is judged as it would enter the model. So
    scaling gains nothing, and a large site is not suspect for having moved further.
    """

    area: float = Field(default=0.08, gt=0, le=1)
    """The largest trigger looked for, as a share of the image times its opacity."""
    steps: PositiveInt = 40
    """Of each upload's search. One is a forward and a backward pass of two encoders on 16 images."""
    ratio: float = Field(default=2, ge=1)
    """Reject an upload whose score is more than this many times the round's median ..."""
    margin: PositiveFloat = 0.5
    """... and more than this above it. A score is the log of how much more the trigger collapses embeddings."""
    drift_ratio: float = Field(default=3, gt=1)
    """Also reject one that moves clean images' embeddings this many times as far as the median upload does."""

    def min_uploads(self) -> int:
        return 3

    def min_images(self) -> int:
        return 8

    def aggregate(self, round: Round) -> Outcome:
        factors = clip_factors(round.norms, median(round.norms))
        findings, drifts = self._examine(round, factors)
        scores = torch.tensor([finding.collapse for finding in findings], dtype=torch.float64)
        usual = float(scores.median())
        limit = max(self.ratio * usual, usual + self.margin)
        drift_limit = max(self.drift_ratio * float(drifts.median()), HARMLESS_DRIFT)
        coefficients = round.shares((scores <= limit) & (drifts <= drift_limit)) * factors
        verdicts = []
        for finding, drift, factor, weight in zip(findings, drifts, factors, coefficients.tolist(), strict=True):
            reason = f"the best trigger scores {finding.collapse:.2f} against a limit of {limit:.2f}"
            if drift > drift_limit:
                reason += f"; it moves clean images by {drift:.2f} against a limit of {drift_limit:.2f}"
            accepted = bool(finding.collapse <= limit and drift <= drift_limit)
            reason += f"; scaled by {factor:.2f}" if accepted and factor < 0.995 else ""
            verdicts.append(Verdict(accepted, weight, finding.collapse, reason, None if accepted else finding.picture))
        return Outcome(round.combine(coefficients), verdicts)

    def _examine(self, round: Round, factors: Tensor) -> tuple[list[Finding], Tensor]:
        reference, suspect = (copy.deepcopy(round.network).eval().requires_grad_(False) for _ in range(2))
        reference.load_state_dict(round.base)
        clean = functional.normalize(reference.embed(round.images))
        # One seed for all, so that luck does not tell the uploads apart.
        seed, findings, drifts = round.seed("triggerscan"), [], []
        for alone in torch.diag(factors):
            suspect.load_state_dict(round.combine(alone))
            drift = float((functional.normalize(suspect.embed(round.images)) - clean).norm(dim=1).mean())
            drifts.append(drift if math.isfinite(drift) else math.inf)
            findings.append(search(suspect, reference, round.images, self.area, self.steps, seed))
        return findings, torch.tensor(drifts, dtype=torch.float64)
