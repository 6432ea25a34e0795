"""What sentry remembers from round to round."""

from collections import defaultdict
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from fssl_common.models.weights import Weights, prefixed, under

# In shares of a round's limit: what a score may be without adding to a client's evidence, and the most that carries
# over. So a score above the limit rejects at once, a lower one by coming again, and a false alarm costs one round.
ALLOWANCE, MOST_CARRIED = 0.5, 0.5
MARKS = 3
# A mark that scores less is not worth trying on other uploads.
FAINT = 0.05
MARK_FADING = 0.9
FORGOTTEN_AFTER = 100


@dataclass
class Case:
    evidence: float = 0
    unsearched: float = 0
    """Its uploads since the last that was searched."""
    last_round: float = 0

    @property
    def convicted(self) -> bool:
        return self.evidence > 1 - ALLOWANCE

    def add(self, share_of_limit: float) -> None:
        self.evidence = max(0, min(self.evidence, MOST_CARRIED) + min(share_of_limit, 2) - ALLOWANCE)


class Casebook:
    def __init__(self, state: Weights) -> None:
        self.cases = defaultdict(Case, {client: Case(*row.tolist()) for client, row in under("case ", state).items()})
        self.marks: list[Tensor] = list(state.get("marks", []))
        """The triggers that have scored highest lately."""
        self._worths: list[float] = state["worths"].tolist() if self.marks else []

    def close_round(self, number: int, marks: list[Tensor], scores: list[float]) -> None:
        """`marks` begin with the remembered ones. Each has its highest score of this round."""
        earlier = [*self._worths, *[0.0] * len(marks)]
        worths = [max(score, MARK_FADING * worth) for score, worth in zip(scores, earlier, strict=False)]
        best = sorted((place for place, worth in enumerate(worths) if worth > FAINT), key=lambda p: -worths[p])[:MARKS]
        self.marks, self._worths = [marks[place].cpu() for place in best], [worths[place] for place in best]
        for client in [client for client, case in self.cases.items() if case.last_round < number - FORGOTTEN_AFTER]:
            del self.cases[client]

    def state(self) -> Weights:
        rows = {client: torch.tensor(astuple(case), dtype=torch.float64) for client, case in self.cases.items()}
        if not self.marks:
            return prefixed("case ", rows)
        worths = torch.tensor(self._worths, dtype=torch.float64)
        return prefixed("case ", rows) | {"marks": torch.stack(self.marks), "worths": worths}
