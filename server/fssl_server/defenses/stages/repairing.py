"""Taking out of the aggregate whatever backdoor it may hold, without knowing of one."""

import copy
import logging
import math
from statistics import median_low

from fssl_common.hardening import drill
from fssl_common.models.network import Network, frozen_copy
from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_server.admission.bounds import change, size
from fssl_server.defenses.base import Outcome
from fssl_server.defenses.effort import usual_effort
from fssl_server.defenses.round import Round
from fssl_server.defenses.stages.base import Stage
from fssl_server.defenses.trigger_search import View

log = logging.getLogger(__name__)

STEPS = 40
# Shares of a tensor's usual change in this round, and of its size. So the repair can undo what an upload can do,
# and an encoder that the clients adapt gently is repaired gently.
RATE, LARGEST_RATE = 0.35, 0.1
# In standard deviations. A drill that moves plain pictures further has gone wrong.
MOST_DRIFT = 1
# Once training has moved them this far, what marks did to the anchor says little about the new model.
STALE_DRIFT = 0.7


class Repairing(Stage):
    """The round's step loses its unfamiliar part. A drill then restores what that part did to plain pictures.

    The drill holds what marks do to what they did to the anchor, an early global model. Teaching the model to ignore
    them would cost accuracy in every round, and holding it to the last round's would let a backdoor add up.
    """

    def __init__(self, steps: int | None) -> None:
        self._steps = steps
        self._anchor: Weights = {}

    def state(self) -> Weights:
        return self._anchor

    def restore(self, state: Weights) -> None:
        self._anchor = state

    def amend(self, round: Round, outcome: Outcome) -> Outcome:
        if not any(verdict.accepted for verdict in outcome.verdicts):
            return outcome
        filtered = round.network.whole(round.familiar.filtered(round.base, outcome.weights))
        if not any((rates := _rates(round)).values()):
            return Outcome(filtered, outcome.verdicts)
        round.progress.begin("repairing the new model")
        teacher, student = frozen_copy(round.network, outcome.weights), copy.deepcopy(round.network)
        student.load_state_dict(filtered)
        known = {id(v.trigger): v.trigger for v in outcome.verdicts if v.trigger is not None}
        generator = devices.generator(student.device, round.seed("repair"))
        steps = self._steps or math.ceil(STEPS * usual_effort(student))
        taught = View(teacher, round.images)
        anchor = self._fitting_anchor(round, taught)
        drill.train(student, drill.Drill(teacher, round.images, generator, list(known.values()), anchor), rates, steps)
        if View(student, round.images).drift_from(taught) <= MOST_DRIFT:
            return Outcome(student.snapshot(), outcome.verdicts)
        log.warning("Round %d is only filtered: the repair's drill changed the model too much.", round.number)
        return Outcome(filtered, outcome.verdicts)

    def _fitting_anchor(self, round: Round, taught: View) -> Network:
        anchor = frozen_copy(round.network, round.network.whole(round.base, self._anchor))
        if not self._anchor or View(anchor, round.images).drift_from(taught) > STALE_DRIFT:
            log.info("From round %d on, the repair's anchor is the model that this round began with.", round.number)
            self._anchor = {name: tensor.clone() for name, tensor in round.network.part(round.base, "shared").items()}
            anchor.load_state_dict(round.base)
        return anchor


def _rates(round: Round) -> dict[str, float]:
    rates = {}
    for name in filter(set(round.parameters).__contains__, round.network.encoder_parameters()):
        base = round.base[name]
        changes = (u.changes[name] if u.changes else change(name, u.weights[name], base) for u in round.uploads)
        rates[name] = min(RATE * median_low(changes), LARGEST_RATE * size(name, base))
    return rates
