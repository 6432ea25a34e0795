"""Whether a model is still alive, measured on the server's images without labels."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from fssl_common.data.images import Examples
from fssl_common.models.evaluation import spread
from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_common.runtime.seeds import derive_seed
from fssl_server.defenses.round import Inspector
from fssl_server.storage.records import Health

EMBEDDED_IMAGES = 16
# A training step on more would be the peak of the server's memory.
STEP_IMAGES = 8
# Above this side, half as many keep the step from being most of a round.
LARGE_SIDE = 160
# With a slope of less than this share of the loss, weight decay is all that an optimizer follows.
DEAD_SLOPE = 1e-6
# Embeddings that differ by rounding alone.
NO_SPREAD = 1e-11
# Shares of the best value so far.
COLLAPSED_SPREAD, AILING_SPREAD, AILING_RANK = 1e-4, 1e-2, 0.15
# The loss is held against the first model's only once it has fallen by this share.
LEARNT = 0.25


class Collapse(Exception):
    """The model cannot be trained or used."""


def effective_rank(embeddings: Tensor) -> float:
    """How many directions the embeddings fill: the exponential of their singular values' entropy (Roy and Vetterli)."""
    unit = functional.normalize(embeddings.cpu().double())
    values = torch.linalg.svdvals(unit - unit.mean(0))
    return math.exp(float(torch.special.entr(values / values.sum()).sum())) if values.any() else 0.0


def measure(inspector: Inspector, weights: Weights) -> Health:
    """On the same images and views in every round. Raises Collapse where anything is not finite."""
    network, task, images = inspector.network, inspector.task, inspector.images
    network.load_state_dict(weights)
    embeddings = network.embed(images[:EMBEDDED_IMAGES]).float()
    loss = gradient = None
    checked = [embeddings]
    if task:
        most = STEP_IMAGES // 2 if images.shape[-1] > LARGE_SIDE else STEP_IMAGES
        rows = torch.arange(max(2, min(most, len(images))), device=network.device)
        # Made-up labels leave a slope even in a classifier that knows all of these images.
        examples = Examples(images[rows % len(images)], rows % max(1, len(task.class_names)))
        task.begin(network, weights)
        generator = devices.generator(network.device, derive_seed(inspector.secret, "health"))
        value = task.loss(network.train(), examples, generator)
        # From finite gradients an optimizer takes a finite step, so none is made: its state is twice the model.
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        slopes = dict(zip(trained, torch.autograd.grad(value, trained, materialize_grads=True), strict=True))
        telling = network.encoder_parameters().values() or trained
        loss, gradient = float(value.detach()), float(torch.stack([slopes[p].norm() for p in telling]).norm())
        checked += [value, *slopes.values(), *network.state_dict().values()]
    if not all(bool(tensor.sum().isfinite()) for tensor in checked) or not math.isfinite(gradient or 0):
        raise Collapse("it could not take one finite training step")
    return Health(loss=loss, gradient=gradient, spread=float(spread(embeddings)), rank=effective_rank(embeddings))


@torch.no_grad()
def _spread_in_training(inspector: Inspector, weights: Weights) -> float:
    """With BatchNorm on the batch's own statistics, and no dropout."""
    network, images = inspector.network, inspector.images[:EMBEDDED_IMAGES]
    network.load_state_dict(weights)
    for layer in network.train().modules():
        layer.training &= isinstance(layer, _BatchNorm)
    return float(spread(network(images)))


class HealthWatch:
    """Compares each new model with the first one and with the best so far."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._marks: dict[str, float] = {}

    def examine(self, base: Weights, weights: Weights) -> Health:
        """Raises Collapse, or returns the measures with a warning where they are far worse than they were."""
        if not self._marks:
            first = measure(self._inspector, base)
            self._marks = {"first loss": first.loss or 0, "had slope": _has_slope(first), "loss": first.loss or 0}
            self._marks |= {"spread": first.spread, "rank": first.rank, "settled": False}
        health, best = measure(self._inspector, weights), self._marks
        # A few images, such as two of noise, may come to embed alike in a sound model.
        telling = len(self._inspector.images) >= STEP_IMAGES
        if best["had slope"] and not _has_slope(health):
            raise Collapse("its loss has no slope left, so training would only erase it")
        faded = health.spread < max(NO_SPREAD, telling * AILING_SPREAD * best["spread"]) < best["spread"]
        if faded and (alive := _spread_in_training(self._inspector, weights)) >= AILING_SPREAD * best["spread"]:
            # Only BatchNorm's statistics are off. They lag behind like this in the first rounds of some encoders.
            health.warning = "BatchNorm's statistics hide the differences between images" if best["settled"] else None
            return health
        if faded and max(health.spread, alive) < max(NO_SPREAD, COLLAPSED_SPREAD * best["spread"]):
            raise Collapse("it embeds all images alike")
        health.warning = self._ailment(health) if telling else None
        best["spread"], best["rank"] = max(best["spread"], health.spread), max(best["rank"], health.rank)
        best["loss"], best["settled"] = min(best["loss"], health.loss or 0), True
        return health

    def _ailment(self, health: Health) -> str | None:
        best, first_loss, task = self._marks, self._marks["first loss"], self._inspector.task
        if health.spread < AILING_SPREAD * best["spread"]:
            return f"its embeddings' spread has fallen from {best['spread']:.2g} to {health.spread:.2g}"
        if task and task.uses_labels:  # A classifier needs few directions, and its loss is on made-up labels.
            return None
        if health.rank < AILING_RANK * best["rank"]:
            return f"its embeddings fill {health.rank:.1f} directions, where they filled {best['rank']:.1f}"
        if health.loss is not None and 0 <= best["loss"] < (1 - LEARNT) * first_loss and health.loss > first_loss:
            return f"its loss of {health.loss:.3g} is worse than the first model's {first_loss:.3g}"
        return None

    def state(self) -> Weights:
        return {name: torch.tensor([value], dtype=torch.float64) for name, value in self._marks.items()}

    def restore(self, state: Weights) -> None:
        self._marks = {name: float(value) for name, value in state.items()}


def _has_slope(health: Health) -> bool:
    return health.gradient is None or health.gradient >= DEAD_SLOPE * abs(health.loss or 0)
