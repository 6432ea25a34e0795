import dataclasses
from typing import ClassVar

import torch

from fssl_client.attacks.base import Attack
from fssl_client.attacks.references import target_label
from fssl_client.job import Job, train_honestly
from fssl_common.data.images import DataSet, Examples
from fssl_common.models.network import Network
from fssl_common.settings.plan import Plan


class DataPoisoning(Attack):
    """Stamps the client's images of the target class, and trains honestly (the paper's Appendix A-B)."""

    needs_target_images: ClassVar[bool] = True

    def setup(self, data: DataSet, plan: Plan) -> None:
        self._label = target_label(data, self.settings)

    def plant(self, network: Network, job: Job) -> None:
        images, labels = job.examples.images, job.examples.labels
        poisoned = torch.where((labels == self._label).view(-1, 1, 1, 1), self.trigger.stamp(images), images)
        train_honestly(network, dataclasses.replace(job, examples=Examples(poisoned, labels)))
