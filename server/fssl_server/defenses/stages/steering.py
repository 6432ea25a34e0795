"""Bounding what one client does to any one tensor over many rounds.

A bound on a single round leaves a patient client free to walk a small tensor, such as a bias, to where the model
dies. So each client has a tally for each tensor: the fading sum of its changes that entered the model.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fssl_common.models.weights import Weights, is_statistic, is_variance, prefixed, under
from fssl_common.runtime.seeds import derive_seed
from fssl_server.defenses.base import Outcome
from fssl_server.defenses.maths import clip_factors, divide, median
from fssl_server.defenses.round import Round
from fssl_server.defenses.stages.base import Stage

DECAY = 0.9
# A tally may be this many times as long as the others'.
LEAD = 3
# Tallies are kept as secret random projections of this length, which keep lengths and angles to about a tenth.
SKETCH = 128
# By chance, the others may hardly have moved a tensor of a few numbers. It is judged as if it had this many more.
EXTRA_NUMBERS = 8
FORGOTTEN_AFTER = 100
# How far running statistics may end from the median upload's, in standard deviations.
STATISTICS_SLACK = 0.2


def sketches(round: Round, names: list[str]) -> Tensor:
    """(uploads, tensors, SKETCH) of the updates, each shrunk to the round's median norm."""
    sums = torch.zeros(len(round), len(names), SKETCH, device=round.network.device)
    for place, name in enumerate(names):
        generator = torch.Generator().manual_seed(derive_seed(round.inspector.secret, "steering", name))
        signs = torch.randint(2, (round.base[name].numel(),), generator=generator, dtype=torch.int8) * 2 - 1
        for block in round.blocks([name]):
            signed, start = block.updates.float() * signs[block.span].to(sums.device), block.span.start % SKETCH
            padded = functional.pad(signed, (start, -(start + signed.shape[1]) % SKETCH))
            sums[:, place] += padded.view(len(round), -1, SKETCH).sum(1)
    return sums.cpu() * clip_factors(round.norms, median(round.norms)).float()[:, None, None]


def leads(tallies: Tensor, rounds: Tensor, sizes: Tensor) -> Tensor:
    """(clients, tensors): each tally's length over its limit. `rounds` is each client's fading count of entries.

    The limit is the upper median of what the others allow. Each allows LEAD times its own tally, except for the part
    with which it pulls back, which counts once. Otherwise a client could raise its own limit by provoking them.
    """
    count, rows = len(rounds), []
    others = ~torch.eye(count, dtype=torch.bool)
    # A newcomer's tally says little about how long a veteran's may be.
    seniority = (rounds[:, None] / rounds[None]).clamp(min=1).square()
    squares = tallies.double().square().sum(2)
    for tally, square, extra in zip(tallies.double().unbind(1), squares.T, _extras(squares, sizes).T, strict=True):
        pulling_back = divide((tally @ tally.T).clamp(max=0).square(), square[:, None])
        allowed = seniority * (LEAD**2 * (square + extra - pulling_back).clamp(min=0) + pulling_back)
        limit = allowed[others].view(count, -1).quantile(0.5, dim=1, interpolation="higher")
        rows.append(torch.where(square > 0, square / limit, 0).sqrt())
    return torch.stack(rows, 1)


def _extras(squares: Tensor, sizes: Tensor) -> Tensor:
    """Nothing for a tensor that the client leaves alone, such as a constant."""
    usual = (squares / sizes).median(dim=1, keepdim=True).values
    return EXTRA_NUMBERS * usual * (squares > 0)


class Steering(Stage):
    def __init__(self) -> None:
        self._tallies: Weights = {}
        self._rounds: Weights = {}
        """By client: the fading count of its updates that entered, and the last round in which it took part."""

    def objections(self, round: Round) -> list[str | None]:
        # Honest training measures the statistics anew, so nothing adds up in them.
        names = [name for name in round.real_valued if not is_statistic(name) and round.base[name].numel()]
        self._updates = sketches(round, names)
        nothing = torch.zeros_like(self._updates[0])
        self._faded = DECAY * torch.stack([self._tallies.get(upload.client, nothing) for upload in round.uploads])
        self._counts = DECAY * torch.stack([self._rounds.get(u.client, torch.zeros(2))[0] for u in round.uploads])
        if len(round) < 3:
            return super().objections(round)
        sizes = torch.tensor([round.base[name].numel() for name in names])
        worst, places = leads(self._faded + self._updates, self._counts + 1, sizes).max(1)
        return [
            f"its changes to {names[place]} add up to far more than the others'"
            + f" ({lead:.1f} times the limit)" * math.isfinite(lead)
            if lead > 1
            else None
            for lead, place in zip(worst.tolist(), places.tolist(), strict=True)
        ]

    def amend(self, round: Round, outcome: Outcome) -> Outcome:
        for place, (upload, verdict) in enumerate(zip(round.uploads, outcome.verdicts, strict=True)):
            self._tallies[upload.client] = self._faded[place] + verdict.accepted * self._updates[place]
            self._rounds[upload.client] = torch.tensor([float(self._counts[place]) + verdict.accepted, round.number])
        for client in [client for client, (_, last) in self._rounds.items() if last < round.number - FORGOTTEN_AFTER]:
            del self._tallies[client], self._rounds[client]
        return Outcome(round.network.whole(outcome.weights, _tethered(round, outcome.weights)), outcome.verdicts)

    def state(self) -> Weights:
        return prefixed("tally ", self._tallies) | prefixed("rounds ", self._rounds)

    def restore(self, state: Weights) -> None:
        self._tallies, self._rounds = under("tally ", state), under("rounds ", state)


def _tethered(round: Round, weights: Weights) -> Weights:
    """The running statistics, held between the global model's and the median upload's, give or take the slack.

    Wrong statistics make honest uploads drift as they correct them, which would make room for worse ones.
    """
    tethered = {}
    for variances in filter(is_variance, round.real_valued):
        means = variances.removesuffix("var") + "mean"
        mean, variance = (
            median(torch.stack([upload.weights[name] for upload in round.uploads]).double()).to(weights[name].dtype)
            for name in (means, variances)
        )
        slack, factor = STATISTICS_SLACK * variance.sqrt(), (1 + STATISTICS_SLACK) ** 2
        ranges = {means: (mean - slack, mean + slack), variances: (variance / factor, variance * factor)}
        for name, (low, high) in ranges.items():
            tethered[name] = weights[name].clamp(low.minimum(round.base[name]), high.maximum(round.base[name]))
    return tethered
