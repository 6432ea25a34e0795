import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median_low
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field, PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor

from fssl_common.models.weights import Weights
from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.maths import clip_factors, median
from fssl_server.defenses.round import Round, Upload
from fssl_server.defenses.rules.neutral_statistics import with_neutral_statistics
from fssl_server.defenses.trigger_search import (
    COARSE_AREA,
    FINE_AREA,
    HARMLESS_DRIFT,
    MARGIN,
    MIN_IMAGES,
    STEPS,
    WIDEST_MARGIN,
    Finding,
    Search,
    by_score,
    is_deep,
    searches,
)
from fssl_server.defenses.wording import about_drift, about_mark, about_scaling, as_evidence

SHARED_LEADS = 3
LEAD_ROUNDS = 20


class _Lead(NamedTuple):
    """The last trigger found in a client's upload."""

    round: int
    logits: Tensor


class _Case(NamedTuple):
    upload: Upload
    finding: Finding
    drift: float
    remark: str = ""


class _Limits(NamedTuple):
    score: float
    drift: float

    def admit(self, case: _Case) -> bool:
        return case.finding.score <= self.score and case.drift <= self.drift

    def convict(self, finding: Finding) -> bool:
        """An upload that overflows is rejected too, but has shown no trigger."""
        return self.score < finding.score < math.inf

    def object_to_trigger_alone(self, case: _Case) -> bool:
        return self.convict(case.finding) and case.drift <= self.drift

    def verdict(self, case: _Case, weight: float, factor: float) -> Verdict:
        admitted, finding = self.admit(case), case.finding
        reason = about_mark(finding.score, self.score)
        if case.drift > self.drift:
            reason += f"; {about_drift(case.drift, self.drift)}"
        reason += about_scaling(factor) if weight else ""
        reason += f"; {case.remark}" if case.remark else ""
        evidence = None if admitted else as_evidence(finding.trigger)
        trigger = finding.trigger if self.convict(finding) else None
        return Verdict(admitted, weight, finding.score, reason, evidence, trigger, self.score)


class TriggerScan(Defense):
    """Searches each upload for a trigger that works on it and not on the global model.

    Each update is first shrunk to the round's median norm, and is judged as it would enter the model. So
    scaling gains nothing, and a large site is not suspect for having moved further.
    """

    revision: ClassVar[int] = 2
    finds_triggers: ClassVar[bool] = True

    area: float = Field(default=FINE_AREA, gt=0, le=1)
    """The largest trigger looked for pixel by pixel, as a share of the image times its opacity."""
    coarse_area: float = Field(default=COARSE_AREA, gt=0, le=1)
    """The same for triggers made of the cells of an 8 x 8 grid."""
    steps: PositiveInt = STEPS
    """Of 16 images each, in an upload's first search and in each plain one. The others take a half and a third."""
    ratio: float = Field(default=2, ge=1)
    """Reject an upload whose score is more than this many times the round's median ..."""
    margin: PositiveFloat = MARGIN
    """... and more than this above it. The margin widens by itself while honest training moves the model much."""
    drift_ratio: float = Field(default=3, gt=1)
    """Also reject one that moves clean images' embeddings this many times as far as the median upload does."""
    steering: bool = True
    opposition: bool = True
    unlearn: bool = True

    _leads: dict[str, _Lead] = PrivateAttr(default_factory=dict)

    def min_uploads(self) -> int:
        return 3

    def min_images(self) -> int:
        return MIN_IMAGES

    def state(self) -> Weights:
        return {f"{lead.round} {client}": lead.logits for client, lead in self._leads.items()}

    def restore(self, state: Weights) -> None:
        for key, logits in state.items():
            number, _, client = key.partition(" ")
            self._leads[client] = _Lead(int(number), logits)

    def aggregate(self, round: Round) -> Outcome:
        factors = clip_factors(round.norms, median(round.norms))
        cases = self._examine(round, factors)
        limits = self._limits(cases)
        cases = [self._review(round, case, factor, limits) for case, factor in zip(cases, factors, strict=True)]
        coefficients = round.shares(torch.tensor([limits.admit(case) for case in cases])) * factors
        verdicts = [
            limits.verdict(case, float(weight), float(factor))
            for case, weight, factor in zip(cases, coefficients, factors, strict=True)
        ]
        return Outcome(replace(round, uploads=[case.upload for case in cases]).combine(coefficients), verdicts)

    def _limits(self, cases: list[_Case]) -> _Limits:
        usual, usual_drift = median_low(case.finding.score for case in cases), median_low(case.drift for case in cases)
        # The further honest training moves a model, the more it changes what some patch does to it.
        margin = max(self.margin, min(usual_drift**2, WIDEST_MARGIN))
        most_drift = max(self.drift_ratio * usual_drift, HARMLESS_DRIFT)
        return _Limits(max(self.ratio * usual, usual + margin), most_drift)

    def _review(self, round: Round, case: _Case, factor: Tensor, limits: _Limits) -> _Case:
        """A second look may acquit a suspect, or convict an upload that the bounds have shrunk."""
        if limits.object_to_trigger_alone(case):
            case = self._acquittal(round, case, factor, limits) or case
        if limits.admit(case):
            case = self._conviction(round, case.upload, limits) or case
        return case

    def _acquittal(self, round: Round, case: _Case, factor: Tensor, limits: _Limits) -> _Case | None:
        """Under the statistics of a site with pale or blurred images, a glaring patch can act as a trigger."""
        if not (neutral := with_neutral_statistics(round, case.upload)):
            return None
        alone = replace(round, uploads=[neutral])
        if next(self._searches(alone, factor[None], "first")).score(case.finding.trigger) > limits.score:
            return None
        # In full, as the statistics may have been a decoy.
        (retried,) = self._examine(alone, factor[None])
        return (
            retried._replace(remark="it passed once its BatchNorm statistics were made neutral")
            if limits.admit(retried)
            else None
        )

    def _conviction(self, round: Round, upload: Upload, limits: _Limits) -> _Case | None:
        """Shrinking some tensors leaves too little of a backdoor to find, and enough to add up over the rounds."""
        # Not the statistics, which would undo a retrial. Nor the head, whose size would only dilute the encoder's.
        names = round.network.encoder_parameters()
        if not (sent := {name: upload.unshrunk[name] for name in names if name in upload.unshrunk}):
            return None
        alone = replace(round, uploads=[Upload(upload.client, round.network.whole(upload.weights, sent))])
        (case,) = self._examine(alone, clip_factors(alone.norms, median(round.norms)))
        # In a model that only the bounds make usable, a score means nothing.
        return (
            case._replace(remark="the mark was found in it as it was sent, before the bounds shrank it")
            if limits.object_to_trigger_alone(case)
            else None
        )

    def _examine(self, round: Round, factors: Tensor) -> list[_Case]:
        """A first search can miss. The second goes on from the best of the upload's own leads and the round's."""
        firsts, drifts, findings = [], [], []
        plain = is_deep(round.network)
        for search in self._searches(round, factors, "first"):
            firsts.append(search.plainly(self.steps) if plain else search.from_scratch(self.steps))
            drifts.append(search.drift())
        shared = [finding.logits for finding in sorted(firsts, key=by_score, reverse=True)[:SHARED_LEADS]]
        self._leads = {c: lead for c, lead in self._leads.items() if lead.round >= round.number - LEAD_ROUNDS}
        for upload, first, search in zip(round.uploads, firsts, self._searches(round, factors, "second"), strict=True):
            earlier = [lead.logits.to(first.logits)] if (lead := self._leads.get(upload.client)) else []
            second = search.from_best([first.logits, *earlier, *shared], self.steps // 2)
            best = max(second, first, key=by_score)
            self._leads[upload.client] = _Lead(round.number, best.logits.cpu())
            best = max(best, search.coarsely(best, self.coarse_area, self.steps // 3), key=by_score)
            if plain:
                best = max(best, search.plainly_and_coarsely(self.coarse_area, self.steps), key=by_score)
            findings.append(best)
        return list(map(_Case, round.uploads, findings, drifts))

    def _searches(self, round: Round, factors: Tensor, purpose: str) -> Iterator[Search]:
        alone = round.progress.each(f"{purpose} search for triggers", torch.diag(factors).unbind())
        return searches(round, map(round.combine, alone), self.area, purpose)
