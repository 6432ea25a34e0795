import torch
from pydantic import PrivateAttr
from torch import Tensor

from fssl_common.models.weights import Weights
from fssl_server.defenses.base import Defense, Outcome, judge
from fssl_server.defenses.maths import ROUNDING, cosines, divide
from fssl_server.defenses.round import BLOCK_NUMBERS, Round


def foolsgold_weights(history_gram: Tensor) -> tuple[Tensor, Tensor]:
    """Each client's weight in 0..1, and its largest cosine with another's history."""
    c = cosines(history_gram).fill_diagonal_(0)
    v = c.amax(1)
    pardoned = torch.where(v[:, None] < v[None], c * divide(v[:, None], v[None]), c)
    a = (1 - pardoned.amax(1)).clamp(0, 1)
    a = torch.where(a > ROUNDING, a / a.max(), 0)
    a = torch.where(a == 1, 0.99, a)
    return (a.logit() + 0.5).clamp(0, 1), v


class FoolsGold(Defense):
    """Slows clients whose summed updates over all rounds point the same way (Fung et al., 2020)."""

    _histories: Weights = PrivateAttr(default_factory=dict)

    def min_uploads(self) -> int:
        return 2

    def state(self) -> Weights:
        return dict(self._histories)

    def restore(self, state: Weights) -> None:
        self._histories = dict(state)

    def aggregate(self, round: Round) -> Outcome:
        for upload in round.uploads:
            update = torch.cat([(upload.weights[n] - round.base[n]).flatten() for n in round.parameters])
            self._histories[upload.client] = update.add_(self._histories.get(upload.client, 0))
        width = max(1, BLOCK_NUMBERS // len(round))
        gram = torch.zeros(len(round), len(round), dtype=torch.float64, device=round.network.device)
        for parts in zip(*(self._histories[u.client].split(width) for u in round.uploads), strict=True):
            block = torch.stack(parts).to(gram)
            gram.addmm_(block, block.T)
        weights, likeness = foolsgold_weights(gram.cpu())
        reasons = [f"history has cosine {cosine:.3f} with another's" for cosine in likeness.tolist()]
        return judge(round, weights * round.priors / round.priors.sum(), likeness, reasons)
