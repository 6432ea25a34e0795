"""Finding clients that undo the others' work: round after round, their updates point against most others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fssl_common.models.weights import Weights
from fssl_server.defenses.maths import ROUNDING, cosines
from fssl_server.defenses.round import Round
from fssl_server.defenses.stages.base import Stage

DECAY = 0.95
# A reversed update opposes the others about as much as they agree. A tally must reach this share of that ...
SHARE = 0.4
# ... and this many rounds' worth more. Once training has settled, one round's cosines are chance.
CHANCE_ROUNDS = 1.5

_USUAL, _TALLY = "usual", "tally "


class Opposition(Stage):
    """A fading sum of each client's agreement with the others, beside that of the cosines' usual size."""

    def __init__(self) -> None:
        self._usual = 0.0
        self._tallies: dict[str, float] = {}

    def objections(self, round: Round) -> list[str | None]:
        # With labels, honest sites that hold other classes than the majority oppose it just as much.
        if len(round) < 3 or ((task := round.inspector.task) and task.uses_labels):
            return super().objections(round)
        return self.count([upload.client for upload in round.uploads], round.gram)

    def count(self, clients: Sequence[str], gram: Tensor) -> list[str | None]:
        """Counts one more round. For each client, why it is rejected, or None."""
        count = len(clients)
        with_others = cosines(gram)[~torch.eye(count, dtype=torch.bool)].view(count, -1)
        # The upper median, so that a minority cannot frame a client by pointing against it.
        agreements = with_others.quantile(0.5, dim=1, interpolation="higher").tolist()
        usual = float(with_others.abs().median())
        self._usual = DECAY * self._usual + usual
        self._tallies = {client: DECAY * tally for client, tally in self._tallies.items() if abs(tally) > ROUNDING}
        limit, objections = -SHARE * self._usual - CHANCE_ROUNDS * usual, []
        for client, agreement in zip(clients, agreements, strict=True):
            tally = self._tallies[client] = self._tallies.get(client, 0) + agreement
            reason = f"round after round, its updates oppose the others' (agreement {tally:.3f}, limit {limit:.3f})"
            objections.append(reason if agreement < 0 and tally < limit else None)
        return objections

    def state(self) -> Weights:
        numbers = {_USUAL: self._usual} | {_TALLY + client: tally for client, tally in self._tallies.items()}
        return {key: torch.tensor([number], dtype=torch.float64) for key, number in numbers.items()}

    def restore(self, state: Weights) -> None:
        self._usual = float(state.get(_USUAL, 0))
        self._tallies = {key.removeprefix(_TALLY): float(state[key]) for key in state if key.startswith(_TALLY)}
