from pydantic import PositiveFloat

from fssl_client.attacks.fields import LearningRate
from fssl_client.attacks.spread_preserving import SpreadPreserving


class FullBudget(SpreadPreserving):
    """Spread-preserving with Adam and no honest training: all the norm that it may have goes to the backdoor."""

    learning_rate: LearningRate = 0.003
    backdoor_only: bool = True
    adam: bool = True
    budget: PositiveFloat | None = 3
