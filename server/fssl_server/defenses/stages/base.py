"""What a stage is."""

from fssl_common.models.weights import Weights
from fssl_server.defenses.base import Outcome
from fssl_server.defenses.round import Round


class Stage:
    """It may object to uploads before the rule runs, and amend the rule's outcome afterwards."""

    def objections(self, round: Round) -> list[str | None]:
        """For each upload, why it is rejected, or None."""
        return [None] * len(round)

    def amend(self, round: Round, outcome: Outcome) -> Outcome:
        return outcome

    def state(self) -> Weights:
        return {}

    def restore(self, state: Weights) -> None:
        pass
