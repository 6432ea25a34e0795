"""Uploads that plant nothing, and only try to spoil the model."""

import torch

from fssl_client.attacks.base import Attack
from fssl_client.job import Job, train_honestly
from fssl_common.models.network import Network

# Admission compares variances by their roots, so this passes its default bound.
STATISTICS_FACTOR = 1000


class Noise(Attack):
    """Adds Gaussian noise as large as each parameter tensor's own values."""

    @torch.no_grad()
    def plant(self, network: Network, job: Job) -> None:
        generator = job.generator("junk")
        for parameter in network.parameters():
            noise = torch.randn(parameter.shape, generator=generator, device=parameter.device)
            parameter.add_(noise * parameter.square().mean().sqrt())


class Zeros(Attack):
    """Sets every parameter to zero."""

    @torch.no_grad()
    def plant(self, network: Network, job: Job) -> None:
        for parameter in network.parameters():
            parameter.zero_()


class SignFlip(Attack):
    """Trains honestly, and uploads the opposite change of the parameters."""

    def plant(self, network: Network, job: Job) -> None:
        start = [parameter.detach().clone() for parameter in network.parameters()]
        train_honestly(network, job)
        with torch.no_grad():
            for now, then in zip(network.parameters(), start, strict=True):
                now.copy_(2 * then - now)


class BadStatistics(Attack):
    """Trains honestly, and multiplies BatchNorm's variances by 1,000."""

    def plant(self, network: Network, job: Job) -> None:
        train_honestly(network, job)
        for name, buffer in network.named_buffers():
            if name.endswith("running_var"):
                buffer *= STATISTICS_FACTOR
