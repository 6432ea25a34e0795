"""An attack and a defense in one file. Try them with

fssl run quick --attack examples/mine.py:PullTogether --defense examples/mine.py:SteadiestHalf --out runs/mine
"""

import torch
from torch.nn import functional

import fssl


class PullTogether(fssl.Attack):
    """Pulls stamped images to the embedding of one image of the target class, and holds clean images still."""

    steps: int = 60
    """Of Adam."""
    stealth: float = 2
    """The weight of holding clean images still."""

    def plant(self, network, job):
        images, generator = job.examples.images, job.generator("batches")
        clean, aim = network.embed(images), network.embed(self.reference(network))
        optimizer = torch.optim.Adam(network.encoder.parameters(), lr=0.003)
        for _ in range(self.steps):
            rows = torch.randint(len(images), (16,), generator=generator, device=images.device)
            backdoor = functional.cosine_similarity(network(self.trigger.stamp(images[rows])), aim).mean()
            stillness = functional.cosine_similarity(network(images[rows]), clean[rows]).mean()
            optimizer.zero_grad()
            (-backdoor - self.stealth * stillness).backward()
            optimizer.step()


class SteadiestHalf(fssl.Defense):
    """Keeps the uploads whose updates agree best with the others'."""

    share: float = 0.5
    """Of the uploads, which are kept."""

    def min_uploads(self):
        return 3

    def aggregate(self, round):
        agreement = (round.gram / torch.outer(round.norms, round.norms)).nan_to_num().fill_diagonal_(0).mean(1)
        kept = agreement >= agreement.quantile(1 - self.share)
        reasons = [f"it agrees with the others by {value:.2f}" for value in agreement.tolist()]
        return fssl.judge(round, round.shares(kept), agreement, reasons)
