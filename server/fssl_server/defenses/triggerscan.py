import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import torch
from pydantic import Field, PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor

from fssl_common.weights import Weights
from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.maths import clip_factors, median
from fssl_server.defenses.neutral_statistics import with_neutral_statistics
from fssl_server.defenses.trigger_search import Finding, Search, View
from fssl_server.defenses.unlearning import unlearn
from fssl_server.round import Round, Upload

# Embeddings that move less than this have not moved, however still the other uploads are.
HARMLESS_DRIFT = 0.1
WIDEST_MARGIN = 1.5
SHARED_LEADS = 3
LEAD_ROUNDS = 20

_by_score = attrgetter("score")


class _Lead(NamedTuple):
    """The last trigger found in a client's upload."""

    round: int
    logits: Tensor


class _Retrial(NamedTuple):
    upload: Upload
    finding: Finding
    drift: Tensor


class TriggerScan(Defense):
    """Searches each upload for a trigger that works on it and not on the global model.

    Each update is first shrunk to the round's median norm, and is judged as it would enter the model. So
    scaling gains nothing, and a large site is not suspect for having moved further.
    """

    area: float = Field(default=0.08, gt=0, le=1)
    """The largest trigger looked for pixel by pixel, as a share of the image times its opacity."""
    coarse_area: float | None = Field(default=0.3, gt=0, le=1)
    """The same for triggers made of the cells of an 8 x 8 grid. `none` leaves that search out."""
    steps: PositiveInt = 40
    """Passes of two encoders on 16 images, in an upload's first search. The next two take a half and a third."""
    ratio: float = Field(default=2, ge=1)
    """Reject an upload whose score is more than this many times the round's median ..."""
    margin: PositiveFloat = 0.15
    """... and more than this above it. The margin widens by itself while honest training moves the model much."""
    drift_ratio: float = Field(default=3, gt=1)
    """Also reject one that moves clean images' embeddings this many times as far as the median upload does."""
    retrial: bool = True
    """Where an upload scores too high, but passes with neutral BatchNorm statistics, accept it with those."""
    unlearn: bool = True
    """Train the aggregate to ignore the triggers of rejected uploads, which an accomplice may have planted too."""

    _leads: dict[str, _Lead] = PrivateAttr(default_factory=dict)

    def min_uploads(self) -> int:
        return 3

    def min_images(self) -> int:
        return 8

    def state(self) -> Weights:
        return {f"{lead.round} {client}": lead.logits for client, lead in self._leads.items()}

    def restore(self, state: Weights) -> None:
        for key, logits in state.items():
            number, client = key.split(" ", 1)
            self._leads[client] = _Lead(int(number), logits)

    def aggregate(self, round: Round) -> Outcome:
        factors = clip_factors(round.norms, median(round.norms))
        findings, drifts = self._examine(round, factors)
        scores = torch.tensor([finding.score for finding in findings], dtype=torch.float64)
        usual, usual_drift = float(scores.median()), float(drifts.median())
        # The further honest training moves a model, the more it changes what some patch does to it.
        margin = max(self.margin, min(usual_drift**2, WIDEST_MARGIN))
        limit = max(self.ratio * usual, usual + margin)
        drift_limit = max(self.drift_ratio * usual_drift, HARMLESS_DRIFT)
        uploads = list(round.uploads)
        for index in range(len(round)) if self.retrial else ():
            if limit < scores[index] < math.inf and drifts[index] <= drift_limit:
                retried = self._retry(round, uploads[index], factors[index], findings[index], limit)
                if retried and retried.finding.score <= limit and retried.drift <= drift_limit:
                    uploads[index], findings[index], drifts[index] = retried
                    scores[index] = retried.finding.score
        coefficients = round.shares((scores <= limit) & (drifts <= drift_limit)) * factors
        verdicts = []
        for index, (finding, drift, factor) in enumerate(zip(findings, drifts, factors, strict=True)):
            reason = f"the best trigger scores {finding.score:.2f} against a limit of {limit:.2f}"
            if drift > drift_limit:
                reason += f"; it moves clean images by {drift:.2f} against a limit of {drift_limit:.2f}"
            accepted = bool(finding.score <= limit and drift <= drift_limit)
            reason += f"; scaled by {factor:.2f}" if accepted and factor < 0.995 else ""
            reason += "; with neutral statistics" if uploads[index] is not round.uploads[index] else ""
            evidence = None if accepted else (finding.trigger * 255).round().byte().cpu()
            verdicts.append(Verdict(accepted, float(coefficients[index]), finding.score, reason, evidence))
        weights = replace(round, uploads=uploads).combine(coefficients)
        if self.unlearn and (found := [finding.trigger for finding in findings if limit < finding.score < math.inf]):
            weights = unlearn(round, weights, found, most_drift=usual_drift)
        return Outcome(weights, verdicts)

    def _retry(self, round: Round, upload: Upload, factor: Tensor, found: Finding, limit: float) -> _Retrial | None:
        """Under the statistics of a site with pale or blurred images, a glaring patch can act as a trigger."""
        if not (neutral := with_neutral_statistics(round, upload)):
            return None
        alone = replace(round, uploads=[neutral])
        if next(self._searches(alone, factor[None], "first")).score(found.trigger) > limit:
            return None
        # In full, as the statistics may have been a decoy.
        (finding,), (drift,) = self._examine(alone, factor[None])
        return _Retrial(neutral, finding, drift)

    def _examine(self, round: Round, factors: Tensor) -> tuple[list[Finding], Tensor]:
        """A first search can miss. The second goes on from the best of the upload's own leads and the round's."""
        firsts, drifts, findings = [], [], []
        for search in self._searches(round, factors, "first"):
            firsts.append(search.from_scratch(self.steps))
            drifts.append(search.drift())
        shared = [finding.logits for finding in sorted(firsts, key=_by_score, reverse=True)[:SHARED_LEADS]]
        self._leads = {c: lead for c, lead in self._leads.items() if lead.round >= round.number - LEAD_ROUNDS}
        for upload, first, search in zip(round.uploads, firsts, self._searches(round, factors, "second"), strict=True):
            earlier = [lead.logits.to(first.logits)] if (lead := self._leads.get(upload.client)) else []
            second = search.from_best([first.logits, *earlier, *shared], self.steps // 2)
            best = max(second, first, key=_by_score)
            self._leads[upload.client] = _Lead(round.number, best.logits.cpu())
            if self.coarse_area:
                best = max(best, search.coarsely(best, self.coarse_area, self.steps // 3), key=_by_score)
            findings.append(best)
        return findings, torch.tensor(drifts, dtype=torch.float64)

    def _searches(self, round: Round, factors: Tensor, purpose: str) -> Iterator[Search]:
        """For each upload in turn. They share one network."""
        original, network = (copy.deepcopy(round.network).eval().requires_grad_(False) for _ in range(2))
        original.load_state_dict(round.base)
        reference = View(original, round.images)
        # One seed for all, so that luck does not tell the uploads apart.
        seed = round.seed(f"{purpose} trigger search")
        for alone in torch.diag(factors):
            network.load_state_dict(round.combine(alone))
            yield Search(View(network, round.images), reference, round.images, self.area, seed)
