import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from fssl_server.defenses.base import Defense, Outcome
from fssl_server.defenses.maths import ROUNDING, cosines, divide, median
from fssl_server.defenses.round import Round
from fssl_server.defenses.rules.norm_clip import clipped_mean


def sign_agreement(round: Round, top_share: float) -> Tensor:
    """MPSA: the share of each update's largest coordinates whose sign is that of most updates."""
    majority = torch.cat([block.updates.sign().sum(0).sign() for block in round.blocks()])
    count = max(1, int(top_share * len(majority)))
    agreement = []
    for upload in round.uploads:
        parts = [(upload.weights[name] - round.base[name]).flatten() for name in round.parameters]
        update = torch.cat(parts).to(majority.device)
        largest = update.abs().topk(count, sorted=False).indices
        agreement.append(int((update[largest].sign() == majority[largest]).sum()) / count)
    return torch.tensor(agreement, dtype=torch.float64)


def deviations(values: Tensor) -> Tensor:
    """From the median, in standard deviations."""
    spread = values.std(correction=0)
    return divide((values - median(values)).abs(), spread * (spread > ROUNDING))


class AlignIns(Defense):
    """Keeps updates whose direction and signs are typical, and clips them (Xu et al., 2025)."""

    top_share: float = Field(default=0.3, gt=0, le=1)
    """The share of an update's largest coordinates whose signs are compared."""
    radius: PositiveFloat = 1
    """Standard deviations from the median that an accepted upload may lie, on both measures."""

    def min_uploads(self) -> int:
        return 3

    def aggregate(self, round: Round) -> Outcome:
        direction = deviations(cosines(round.products)[-1, :-1])
        signs = deviations(sign_agreement(round, self.top_share))
        scores = torch.maximum(direction, signs)
        accepted = scores < self.radius
        bound = float(median(round.norms[accepted])) if accepted.any() else 0
        pairs = zip(direction.tolist(), signs.tolist(), strict=True)
        reasons = [f"direction {d:.2f} and signs {s:.2f} deviations from the median" for d, s in pairs]
        return clipped_mean(round, accepted, bound, scores, reasons)
