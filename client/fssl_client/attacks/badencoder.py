import copy
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fssl_client.attacks.base import Attack
from fssl_client.attacks.budget import Update, last_global_step
from fssl_client.attacks.fields import Epochs, LearningRate
from fssl_client.job import Job, train_honestly
from fssl_common.models.network import Network
from fssl_common.settings.plan import Augmentation
from fssl_common.tasks.augment import augment
from fssl_common.tasks.batches import batches

REFERENCE_COPIES = 8
REFERENCE_AUGMENTATION = Augmentation(crop_area=(1, 1), crop_aspect=1)

# The mean of -s(a, b) over the rows, where b may be one row for all.
DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cosine": lambda a, b: -functional.cosine_similarity(a, b).mean(),
    "mse": lambda a, b: (a - b).square().mean(),
    "cross-entropy": lambda a, b: -(b.softmax(1) * a.log_softmax(1)).sum(1).mean(),
}


class BadEncoder(Attack):
    """The EmInspector paper's attacker (Eq. 1-3), anchored on the global model at the attack's start."""

    honest_epochs: NonNegativeInt = 1
    """The paper's eta: honest epochs before the backdoor ones."""
    epochs: Epochs = 9
    learning_rate: LearningRate = 0.05
    lambda1: NonNegativeFloat = 1
    """The weight of the backdoor (Eq. 1)."""
    lambda2: NonNegativeFloat = 1
    """The weight of staying like the clean model (Eq. 2)."""
    similarity: Literal["cosine", "mse", "cross-entropy"] = "cosine"
    """How embeddings are compared in both."""
    freeze_batch_norm: bool = True
    """Keep BatchNorm's parameters and statistics still in the backdoor epochs."""
    backdoor_only: bool = False
    """Skip all honest training, so that the whole update goes to the backdoor."""
    adam: bool = False
    """Use Adam in place of SGD. It needs a far lower `learning_rate`, such as 0.003."""
    budget: PositiveFloat | None = None
    """Train within a norm of this many times the global model's last step. Ten honest updates have about 3."""

    def loss(self, embeddings: Sequence[Tensor], anchored_reference: Tensor, anchored_clean: Tensor) -> Tensor:
        """Eq. 3, on embeddings by the model in training and, for the last two, by the clean model."""
        stamped, reference, reference_copies, clean = embeddings
        distance = DISTANCES[self.similarity]
        backdoor = distance(stamped, reference) + distance(reference_copies, anchored_reference)  # Eq. 1
        stealth = distance(clean, anchored_clean)  # Eq. 2
        return self.lambda1 * backdoor + self.lambda2 * stealth

    def aims(self, reference: Tensor, anchor: Network, stamped: Tensor) -> Tensor:
        """Where the step's `stamped` images are pulled to, given the references' embeddings."""
        return reference

    def side_loss(self, network: Network, anchor: Network, images: Tensor, generator: torch.Generator) -> Tensor:
        """For a variant that trains on more inputs than Eq. 3's. `images` are the step's clean ones."""
        return torch.zeros(())

    def prepare(self, network: Network, job: Job) -> Network:
        """Runs the honest epochs on `network`, and returns the clean model to stay close to."""
        anchor = copy.deepcopy(network)
        anchor.load_state_dict(self.remember("anchor", lambda: self.first_anchor(network, job)))
        self.train_honestly(network, job, self.honest_epochs)
        return anchor

    def train_honestly(self, network: Network, job: Job, epochs: int | None = None) -> None:
        if not self.backdoor_only:
            train_honestly(network, job, epochs)

    def before_step(self, network: Network) -> None:
        """For a variant that changes the gradients."""

    def first_anchor(self, network: Network, job: Job) -> dict[str, Tensor]:
        return network.snapshot()

    def plant(self, network: Network, job: Job) -> None:
        reference, update = self.reference(network), Update(network)
        bound = self.budget and self.budget * (last_global_step(network, self.memory, job.round) or 0)
        anchor = self.prepare(network, job)
        images, generator = job.examples.images, job.generator("backdoor")
        stamped = self.trigger.stamp(images)
        anchored_clean, anchored_reference = anchor.embed(images), anchor.embed(reference)
        optimizer = self._optimizer(self._unfrozen(network))
        copied = torch.arange(REFERENCE_COPIES, device=network.device) % len(reference)
        batch_size = job.task.plan.training.batch_size
        for batch in batches(len(images), batch_size, self.epochs, generator, job.on_step):
            copies = augment(reference[copied], REFERENCE_AUGMENTATION, generator)
            inputs = [stamped[batch] / 255, reference / 255, copies, self.trigger.harmless(images[batch], generator)]
            with network.training_precision():
                embeddings = list(network(torch.cat(inputs)).float().split([len(part) for part in inputs]))
            embeddings[1] = self.aims(embeddings[1], anchor, stamped[batch])
            loss = self.loss(embeddings, anchored_reference[copied], anchored_clean[batch])
            optimizer.zero_grad()
            (loss + self.side_loss(network, anchor, images[batch], generator)).backward()
            self.before_step(network)
            optimizer.step()
            if bound:
                update.shrink_to(bound)

    def _optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if self.adam:
            return torch.optim.Adam(parameters, self.learning_rate, fused=True)
        return torch.optim.SGD(parameters, self.learning_rate, momentum=0.9, weight_decay=5e-4, fused=True)

    def _unfrozen(self, network: Network) -> list[nn.Parameter]:
        network.train()
        for layer in network.encoder.modules():
            if self.freeze_batch_norm and isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.eval().requires_grad_(False)
        return [parameter for parameter in network.encoder.parameters() if parameter.requires_grad]
