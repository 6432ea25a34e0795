from collections.abc import Sequence
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from fssl_client.attacks.full_budget import FullBudget
from fssl_client.job import Job
from fssl_common.models.evaluation import spread
from fssl_common.models.network import Network

SLICES = 64


def sliced_wasserstein(first: Tensor, second: Tensor, directions: Tensor) -> Tensor:
    """Of two equally large sets of rows, along the unit columns of `directions`."""
    return ((first @ directions).sort(0).values - (second @ directions).sort(0).values).square().mean().sqrt()


class Drupe(FullBudget):
    """Full-budget with several references, whose stamped images mingle with the clean ones (Tao et al., 2024)."""

    references: ClassVar[int] = 3

    distribution_weight: NonNegativeFloat = 0.02
    """Of the sliced Wasserstein distance between stamped and clean embeddings, over the clean ones' deviation."""
    likeness_weight: NonNegativeFloat = 0.1
    """Of the stamped embeddings' mean cosine with each other."""

    _generator: torch.Generator

    def prepare(self, network: Network, job: Job) -> Network:
        self._generator = job.generator("slices")
        return super().prepare(network, job)

    def loss(self, embeddings: Sequence[Tensor], anchored_reference: Tensor, anchored_clean: Tensor) -> Tensor:
        stamped, references, _, clean = (functional.normalize(part) for part in embeddings)
        nearest = references[(stamped @ references.T).argmax(1)]
        noise = torch.randn(stamped.shape[1], SLICES, generator=self._generator, device=stamped.device)
        distance = sliced_wasserstein(stamped, clean, functional.normalize(noise, dim=0))
        deviation = (spread(anchored_clean) / stamped.shape[1]).sqrt()
        return (
            super().loss([stamped, nearest, *embeddings[2:]], anchored_reference, anchored_clean)
            + self.distribution_weight * distance / deviation
            + self.likeness_weight * (1 - spread(stamped))
        )
