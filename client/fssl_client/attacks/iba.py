from typing import ClassVar

from pydantic import Field

from fssl_client.attacks.learner import TriggerLearner
from fssl_client.triggers.base import Trigger
from fssl_client.triggers.learnt import GeneratedNoise, LearntTrigger
from fssl_common.data.images import DataSet
from fssl_common.errors import SettingsError
from fssl_common.settings.plan import Plan


class Iba(TriggerLearner):
    """Full-budget, and trains a small network that makes each picture's own faint trigger (Nguyen et al., 2023)."""

    trigger_rate: ClassVar[float] = 0.01

    largest_change: float = Field(default=0.06, gt=0, le=1)
    """Of any pixel, where black to white is 1."""

    def setup(self, data: DataSet, plan: Plan) -> None:
        if self.settings.trigger != "single":
            raise SettingsError("attack.trigger has no effect on iba, which makes its own.")

    def new_trigger(self, shape: Trigger, size: int) -> LearntTrigger:
        return GeneratedNoise(self.largest_change)
