from typing import ClassVar

import torch

from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.round import Round
from fssl_server.storage.records import NOT_INSPECTED


class FedAvg(Defense):
    """No defense: the mean of all uploads, weighted by sample count (McMahan et al., 2017)."""

    weighs_by_samples: ClassVar[bool] = True

    def aggregate(self, round: Round) -> Outcome:
        shares = round.shares(torch.ones(len(round)))
        verdicts = [Verdict(True, share, None, NOT_INSPECTED) for share in shares.tolist()]
        return Outcome(round.combine(shares), verdicts)
