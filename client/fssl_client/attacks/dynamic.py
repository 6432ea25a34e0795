import math

import torch
from pydantic import Field
from torch import Tensor

from fssl_client.attacks.base import Attack
from fssl_client.attacks.fields import DistanceWeight, Epochs, GlobalPull, LearningRate
from fssl_client.attacks.references import target_label
from fssl_client.attacks.symbiosis import Symbiosis
from fssl_client.job import Job
from fssl_common.data.images import DataSet, Examples
from fssl_common.models.network import Network
from fssl_common.settings.plan import Plan
from fssl_common.tasks import Task
from fssl_common.tasks.batches import batches


class Dynamic(Attack):
    """Relabels stamped images, and trains a model of its own that it keeps between rounds (Huang, 2020)."""

    epochs: Epochs = 9
    learning_rate: LearningRate = 0.05
    poison_share: float = Field(default=0.12, gt=0, le=1)
    """Of the client's images, which are stamped and relabelled."""
    p: GlobalPull = "adaptive"
    distance_weight: DistanceWeight = 1

    def setup(self, data: DataSet, plan: Plan) -> None:
        self._label = target_label(data, self.settings)

    def check_task(self, task: Task) -> None:
        task.require_label_layer("The attack dynamic, unlike dynamic-encoder,")

    def split(self, examples: Examples, generator: torch.Generator) -> tuple[Examples, Examples]:
        """The clean examples and the poisoned ones. Each round draws others, and neither part is empty."""
        order = torch.randperm(len(examples), generator=generator, device=generator.device)
        count = min(math.ceil(self.poison_share * len(examples)), len(examples) - 1)
        chosen = examples[order[:count]]
        poisoned = Examples(self.trigger.stamp(chosen.images), torch.full_like(chosen.labels, self._label))
        return examples[order[count:]], poisoned

    def plant(self, network: Network, job: Job) -> None:
        task, generator = job.task, job.generator("backdoor")
        clean, poisoned = self.split(job.examples, generator)

        def hits() -> Tensor:
            return task.classifier(network, clean, neighbours=1)(poisoned.images) == self._label

        symbiosis = Symbiosis(self, network, job, hits)
        optimizer = task.optimizer(network.train().parameters(), self.learning_rate)
        batch_size = task.plan.training.batch_size
        for batch in batches(len(clean), batch_size, self.epochs, generator, job.on_step):
            drawn = torch.randint(len(poisoned), batch.shape, generator=generator, device=generator.device)
            # Eq. 5 adds the two parts' mean losses. Equal halves of one batch give BatchNorm both at once.
            class_loss = 2 * task.loss(network, clean[batch] + poisoned[drawn], generator)
            optimizer.zero_grad()
            symbiosis.loss(class_loss).backward()
            optimizer.step()
        symbiosis.keep()
