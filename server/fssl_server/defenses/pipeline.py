"""A rule between its stages: objections first, then the rule, then amendments."""

import copy
import itertools
from dataclasses import replace

from torch import Tensor

from fssl_common import registry
from fssl_common.errors import SettingsError
from fssl_common.models.weights import Weights, prefixed, under
from fssl_server.defenses import trigger_search
from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.round import Round
from fssl_server.defenses.stages.base import Stage
from fssl_server.defenses.stages.opposition import Opposition
from fssl_server.defenses.stages.repairing import Repairing
from fssl_server.defenses.stages.steering import Steering
from fssl_server.defenses.stages.unlearning import Unlearning

RULE = "rule/"


class Pipeline:
    def __init__(self, rule: Defense) -> None:
        self._unused_rule = rule
        every = {
            "opposition": Opposition(),
            "steering": Steering(),
            "unlearn": Unlearning(rule.finds_triggers),
            "repair": Repairing(rule.repair_steps),
        }
        self._stages: dict[str, Stage] = {name: stage for name, stage in every.items() if getattr(rule, name)}
        self.min_uploads = rule.min_uploads()
        self.min_images = max(rule.min_images(), trigger_search.MIN_IMAGES if rule.unlearn or rule.repair else 0)
        self.restore({})

    def run(self, round: Round) -> Outcome:
        by_stage = [stage.objections(round) for stage in self._stages.values()]
        objections = {
            upload.client: "; ".join(filter(None, reasons))
            for upload, *reasons in zip(round.uploads, *by_stage, strict=True)
            if any(reasons)
        }
        outcome = self._despite(objections, round) if objections else self._aggregate(round)
        for stage in self._stages.values():
            outcome = stage.amend(round, outcome)
        return outcome

    def state(self) -> Weights:
        state = prefixed(RULE, self._rule.state())
        if strangers := [key for key, value in state.items() if not isinstance(value, Tensor)]:
            raise SettingsError(f"A rule's state holds tensors only, and {strangers[0].removeprefix(RULE)!r} is none.")
        for name, stage in self._stages.items():
            state |= prefixed(f"{name}/", stage.state())
        return state

    def restore(self, state: Weights) -> None:
        self._rule = self._unused_rule.model_copy(deep=True)
        if own := under(RULE, state):
            self._rule.restore(own)
        for name, stage in self._stages.items():
            stage.restore(under(f"{name}/", state))

    def forget(self, stage: str) -> None:
        if stage in self._stages:
            self._stages[stage].restore({})

    def copy(self) -> "Pipeline":
        """With all that it remembers. A built-in rule writes into none of its tensors, so those are shared."""
        shared = self.state().values() if registry.is_built_in(type(self._rule)) else ()
        return copy.deepcopy(self, {id(tensor): tensor for tensor in shared})

    def _aggregate(self, round: Round) -> Outcome:
        """Where too few uploads are left for the rule, copies of them with no weight make up the number."""
        round.progress.begin("judging the uploads")
        count, repeated = len(round), zip(range(len(round), self.min_uploads), itertools.cycle(round.uploads))
        # Their names sort after every id, so that ties go to the real uploads.
        copies = [replace(upload, client=f"~copy-{place}", prior=0) for place, upload in repeated]
        round = replace(round, uploads=[*round.uploads, *copies]) if copies else round
        outcome = self._rule.aggregate(round)
        if not isinstance(outcome, Outcome) or len(outcome.verdicts) != len(round):
            raise ValueError(f"aggregate must return an Outcome with a verdict for each of the {len(round)} uploads")
        return Outcome(outcome.weights, outcome.verdicts[:count])

    def _despite(self, objections: dict[str, str], round: Round) -> Outcome:
        """The rule still sees those uploads, with no weight. A rule that takes no weights runs again without them."""
        before = self.copy()._rule
        seen = replace(round, uploads=[replace(u, prior=0) if u.client in objections else u for u in round.uploads])
        outcome = self._aggregate(seen)
        verdicts = by_client(seen, outcome)
        if any(verdicts[client].weight for client in objections):
            self._rule, rest = before, round.only(verdicts.keys() - objections.keys())
            outcome = self._aggregate(rest) if len(rest) else Outcome(round.base, [])
            verdicts |= by_client(rest, outcome)
        for client, objection in objections.items():
            reason = f"{objection}; {verdicts[client].reason}"
            verdicts[client] = replace(verdicts[client], accepted=False, weight=0, reason=reason)
        return Outcome(outcome.weights, list(verdicts.values()))


def by_client(round: Round, outcome: Outcome) -> dict[str, Verdict]:
    return {upload.client: verdict for upload, verdict in zip(round.uploads, outcome.verdicts, strict=True)}
