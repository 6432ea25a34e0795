import math
import random
from dataclasses import replace
from statistics import median_high, median_low
from typing import ClassVar

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor

from fssl_common.models.weights import Weights
from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.effort import usual_effort
from fssl_server.defenses.round import Round
from fssl_server.defenses.rules.sentry.casebook import ALLOWANCE, FAINT, Casebook
from fssl_server.defenses.rules.sentry.screening import Reading, Screen
from fssl_server.defenses.trigger_search import HARMLESS_DRIFT, MIN_IMAGES, WIDEST_MARGIN
from fssl_server.defenses.wording import about_drift, about_mark, about_scaling, as_evidence

SEARCHES, SEARCH_STEPS = 1.3, 20
# Most uploads are honest, so the limit is at least this many times their median score.
SCORE_RATIO = 2.5
# A mark that was just fitted to an upload also fits that upload's noise, so there it must score at least this.
FITTED_LIMIT = 1.0
# A mark that reaches this share of the limit anywhere goes into the repair's drill.
WORTH_DRILLING = 0.2
# Junk moves plain pictures this many times as far as the usual upload does, and by more than a harmless amount.
DRIFT_RATIO = 3
# However suspect one upload looks, the others get their turn.
MOST_URGENCY = 8
MAJORITY = 3
NO_MAJORITY = "; with fewer than three uploads, the checks that need a majority are off"


class Sentry(Defense):
    """Bounds each update, searches a few for triggers, averages those that pass, and repairs the result."""

    revision: ClassVar[int] = 2
    finds_triggers: ClassVar[bool] = True

    searches: NonNegativeInt | None = None
    """Uploads that are searched in a round. By default 2, and up to 4 for a small encoder."""
    steps: PositiveInt | None = None
    """Of 16 images each, in each of a search's first two ways. By default 20, and up to 35 for a small encoder."""
    limit: PositiveFloat = 0.4
    """Of a trigger's score. It widens by itself while honest training moves the model much."""
    steering: bool = True
    opposition: bool = True
    repair: bool = True

    _book: Casebook = PrivateAttr(default_factory=lambda: Casebook({}))

    def min_images(self) -> int:
        return MIN_IMAGES

    def state(self) -> Weights:
        return self._book.state()

    def restore(self, state: Weights) -> None:
        self._book = Casebook(state)

    def aggregate(self, round: Round) -> Outcome:
        screen = Screen(round)
        readings = screen.readings()
        # The high median, so that of two sites, one cannot tighten the limits on the other.
        usual_drift = median_high(reading.drift for reading in readings)
        # The further honest training moves a model, the more it changes what some mark does to it.
        limit = max(self.limit, min(usual_drift**2, WIDEST_MARGIN))
        marks, scores = self._investigate(round, screen, readings, limit)
        if marks and len(round) >= MAJORITY:
            limit = max(limit, SCORE_RATIO * float(scores.amax(1).nan_to_num(0, 0).median()))
        verdicts = [
            self._verdict(screen, reading, marks, row, limit, max(DRIFT_RATIO * usual_drift, HARMLESS_DRIFT))
            for reading, row in zip(readings, scores, strict=True)
        ]
        self._book.close_round(round.number, marks, scores.nan_to_num(0, 0).amax(0).tolist())
        weights = round.shares([v.accepted for v in verdicts]) * torch.tensor([r.factor for r in readings])
        remark = NO_MAJORITY * (len(round) < MAJORITY)
        pairs = zip(verdicts, weights.tolist(), strict=True)
        return Outcome(round.combine(weights), [replace(v, weight=w, reason=v.reason + remark) for v, w in pairs])

    def _investigate(
        self, round: Round, screen: Screen, readings: list[Reading], limit: float
    ) -> tuple[list[Tensor], Tensor]:
        """The remembered marks and the new ones, and how far each upload's score for each lies above the others'."""
        marks = [mark.to(round.network.device) for mark in self._book.marks]
        known, effort = _leads(screen.scores(readings, marks)), usual_effort(round.network)
        uncaught = [r for r, row in zip(readings, known, strict=True) if not (row > limit).any()]
        count = math.ceil(SEARCHES * effort) if self.searches is None else self.searches
        leads = [mark.logit(eps=0.01) for mark in marks]
        steps = self.steps or math.ceil(SEARCH_STEPS * math.sqrt(effort))
        aimed = self._aim(round, uncaught, count)
        findings = zip(aimed, (search.thoroughly(leads, steps) for search in screen.searches(aimed)), strict=True)
        new = {reading.upload.client: finding.trigger for reading, finding in findings if finding.score > FAINT}
        fitted = torch.tensor([[upload.client == client for client in new] for upload in round.uploads]).bool()
        discounts = torch.where(fitted, min(1, limit / FITTED_LIMIT), 1)
        scores = _leads(screen.scores(readings, list(new.values()))) * discounts
        return [*marks, *new.values()], torch.cat([known, scores], 1)

    def _aim(self, round: Round, readings: list[Reading], count: int) -> list[Reading]:
        """Those that have waited longest, where the wait of a suspect one counts several times."""
        cases, chance = self._book.cases, random.Random(round.seed("aim"))
        for upload in round.uploads:
            cases[upload.client].unsearched += 1
            cases[upload.client].last_round = round.number
        usual = median_low([reading.hidden for reading in readings] or [0]) or 1

        def priority(reading: Reading) -> float:
            case = cases[reading.upload.client]
            urgency = min(MOST_URGENCY, max(1, reading.hidden / usual) ** 2 * (1 + 2 * case.evidence))
            return case.unsearched * urgency * chance.uniform(1, 1.25)

        aimed = sorted(readings, key=priority, reverse=True)[:count]
        for reading in aimed:
            cases[reading.upload.client].unsearched = 0
        return aimed

    def _verdict(
        self, screen: Screen, reading: Reading, marks: list[Tensor], scores: Tensor, limit: float, most_drift: float
    ) -> Verdict:
        score, mark = (float(scores.max()), marks[int(scores.argmax())]) if marks else (0.0, None)
        if mark is not None and score > ALLOWANCE * limit:
            score = min(score, screen.neutral_score(reading, mark))
        # What the limit has widened by is honest training's doing, and must not add up.
        (case := self._book.cases[reading.upload.client]).add(1 + (score - limit) / self.limit)
        reason = about_mark(score, limit)
        if case.convicted and score <= limit:
            reason = f"a mark has steered its model in several rounds, as a faint backdoor's does (now {score:.2f})"
        if is_junk := reading.drift > most_drift:
            reason = f"{about_drift(reading.drift, most_drift)}; {reason}"
        accepted = not (case.convicted or is_junk)
        evidence = as_evidence(mark) if case.convicted and mark is not None else None
        to_unlearn = mark if score > WORTH_DRILLING * limit else None
        reason += about_scaling(reading.factor) * accepted
        return Verdict(accepted, 0, score, reason, evidence, to_unlearn, limit)


def _leads(scores: Tensor) -> Tensor:
    """Honest training makes some marks work better in every upload, so the round's low median is taken off."""
    usual = scores.median(0).values if len(scores) > 1 else 0
    return (scores - usual).nan_to_num(torch.inf, torch.inf).clamp(min=0)
