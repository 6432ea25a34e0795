"""The order in which a training loop takes its images."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

OnStep = Callable[[int, int], None]
"""Called with the steps done and the steps in all. It may raise to end the training."""

Batch = TypeVar("Batch")


def batches(
    count: int, batch_size: int, epochs: int, generator: torch.Generator, on_step: OnStep | None = None
) -> Iterator[Tensor]:
    """Shuffled indices."""
    return shuffled(iter, count, batch_size, epochs, generator, on_step)


def shuffled(
    take: Callable[[Sequence[Tensor]], Iterator[Batch]],
    count: int,
    batch_size: int,
    epochs: int,
    generator: torch.Generator,
    on_step: OnStep | None = None,
    max_steps: int | None = None,
) -> Iterator[Batch]:
    """`take` gets an epoch's indices at once, so that it can read ahead.

    The batches are of even size, and none has a single image, on which BatchNorm cannot train.
    """
    per_epoch = min(math.ceil(count / batch_size), max(1, count // 2))
    steps = min(epochs * per_epoch, max_steps or epochs * per_epoch)
    for done in range(0, steps, per_epoch):
        order = torch.randperm(count, generator=generator, device=generator.device)
        for step, batch in enumerate(take(order.tensor_split(per_epoch)[: steps - done]), done + 1):
            yield batch
            if on_step:
                on_step(step, steps)
