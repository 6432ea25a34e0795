"""Triggers that an attacker trains."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fssl_client.triggers.base import Trigger


class LearntTrigger(Trigger, nn.Module):
    def apply(self, pixels: Tensor) -> Tensor:  # type: ignore[override]
        stamped: Tensor = self.to(pixels.device)(pixels)
        return stamped


class LearntPatch(LearntTrigger):
    """Any colours, wherever another trigger hides the picture."""

    cover: Tensor

    def __init__(self, shape: Trigger, size: int) -> None:
        super().__init__()
        black, white = shape.apply(torch.tensor([0.0, 255]).view(2, 1, 1, 1).repeat(1, 3, size, size))
        self.register_buffer("cover", (1 - (white - black) / 255).clamp(0, 1))
        self.logits = nn.Parameter(torch.zeros(3, size, size))

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.lerp(255 * self.logits.sigmoid(), self.cover)


class GeneratedNoise(LearntTrigger):
    """A small U-Net, which gives each picture a perturbation of its own."""

    def __init__(self, largest_change: float) -> None:
        super().__init__()
        self._largest_change = largest_change
        self.near = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.LeakyReLU(0.2))
        self.far = nn.Sequential(
            *(nn.Conv2d(8, 16, 3, 2, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(16, 8, 3, padding=1), nn.LeakyReLU(0.2))
        )
        self.out = nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, pixels: Tensor) -> Tensor:
        near = self.near(pixels / 64 - 2)
        far = functional.interpolate(self.far(near), pixels.shape[2:])
        noise: Tensor = self.out(torch.cat([near, far], 1)).tanh()
        return (pixels + 255 * self._largest_change * noise).clamp(0, 255)
