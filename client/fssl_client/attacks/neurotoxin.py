import copy

import torch
from pydantic import Field
from torch import Tensor

from fssl_client.attacks.full_budget import FullBudget
from fssl_client.job import Job
from fssl_common.models.network import Network


class Neurotoxin(FullBudget):
    """Full-budget, but leaves alone the weights that honest training changes most (Zhang et al., 2022)."""

    avoided: float = Field(default=0.01, gt=0, lt=1)
    """The share of the encoder's weights with the largest honest gradient, which it does not change."""

    _allowed: dict[str, Tensor]

    def prepare(self, network: Network, job: Job) -> Network:
        probe, generator = copy.deepcopy(network).train(), job.generator("honest gradient")
        for batch in job.task.batches(job.examples, generator, epochs=1):
            job.task.loss(probe, batch, generator).backward()
        sizes = {name: p.grad.abs() for name, p in probe.encoder_parameters().items() if p.grad is not None}
        every = torch.cat([size.flatten() for size in sizes.values()])
        limit = every.kthvalue(round((1 - self.avoided) * len(every))).values
        self._allowed = {name: size <= limit for name, size in sizes.items()}
        return super().prepare(network, job)

    def before_step(self, network: Network) -> None:
        for name, parameter in network.encoder_parameters().items():
            if parameter.grad is not None:
                parameter.grad.mul_(self._allowed[name])
