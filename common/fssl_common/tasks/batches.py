"""The order in which a training loop takes its images."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

OnStep = Callable[[int, int], None]
"""Called with the steps done and the steps in all. It may raise to end the training."""


def batches(
    count: int, batch_size: int, epochs: int, generator: torch.Generator, on_step: OnStep | None = None
) -> Iterator[Tensor]:
    """Shuffled indices in batches of even size. None has a single image, on which BatchNorm cannot train."""
    per_epoch = min(math.ceil(count / batch_size), max(1, count // 2))
    for epoch in range(epochs):
        order = torch.randperm(count, generator=generator, device=generator.device)
        for step, batch in enumerate(order.tensor_split(per_epoch), epoch * per_epoch + 1):
            yield batch
            if on_step:
                on_step(step, epochs * per_epoch)
