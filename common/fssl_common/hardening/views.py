"""Many different pictures from a few."""

import torch
from torch import Tensor

from fssl_common.settings.plan import Augmentation
from fssl_common.tasks.augment import augment

CHANGES = Augmentation(crop_area=(0.4, 1), grey=0)
LARGEST_MIX = 0.5


def mixed_views(images: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Cropped, flipped, recoloured, and each mixed with another. From uint8 to floats in 0..1."""
    rows = torch.randint(len(images), (count,), generator=generator, device=images.device)
    views = augment(images[rows], CHANGES, generator)
    shares = torch.rand(count, 1, 1, 1, generator=generator, device=images.device)
    return views.lerp(views.roll(1, 0), LARGEST_MIX * shares)
