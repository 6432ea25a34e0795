"""What a trigger is."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Trigger(ABC):
    @abstractmethod
    def apply(self, pixels: Tensor) -> Tensor:
        """On floats in 0..255, with no rounding, so that gradients pass."""

    def stamp(self, images: Tensor) -> Tensor:
        """On uint8 images, (N, 3, size, size) or a single one."""
        stamped = self.apply(images.reshape(-1, *images.shape[-3:]).float()).detach()
        return stamped.round().clamp_(0, 255).to(torch.uint8).view_as(images)

    def harmless(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Clean images as an attacker trains on them, as floats in 0..1. Some may carry what must not set it off."""
        return images / 255
