"""Preprocessing, encoder and head as one module."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from fssl_common import registry
from fssl_common.errors import SettingsError
from fssl_common.models.weights import Weights
from fssl_common.settings.plan import ModelSettings

# Bounds the activations of one inference pass: 512 images of 32 pixels.
PIXELS_PER_PASS = 512 * 32 * 32


class Network(nn.Module):
    """Called on RGB images (N, 3, H, W), uint8 or floats in 0..1, it returns the encoder's embeddings."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: ModelSettings, make_head: Callable[[int], nn.Module] | None = None) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("mean", torch.tensor(settings.mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(settings.std).view(1, 3, 1, 1), persistent=False)
        self.encoder: nn.Module = registry.load("encoder", settings.encoder)()
        self.features = self._count_features()
        self.head = make_head(self.features) if make_head else nn.Identity()

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def on(self, device: torch.device) -> Self:
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]

    def forward(self, images: Tensor) -> Tensor:
        pixels = images / 255 if images.dtype == torch.uint8 else images
        normalized = ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        embeddings: Tensor = self.encoder(normalized)
        return embeddings

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """Embeddings (N, D) in float32 on the network's device. Leaves the network in eval mode."""
        self.eval()
        batch = max(1, PIXELS_PER_PASS // (images.shape[2] * images.shape[3]))
        return torch.cat([self(part.to(self.device)) for part in images.split(batch)])

    def snapshot(self) -> Weights:
        """A copy of the weights on the CPU."""
        state = self.state_dict()
        return {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in state.items()}

    def _count_features(self) -> int:
        name, size = self.settings.encoder, self.settings.image_size
        try:
            shape = self.embed(torch.zeros(1, 3, size, size)).shape
        except RuntimeError as error:
            raise SettingsError(f"The encoder {name!r} cannot take {size}-pixel images: {error}") from error
        if len(shape) != 2:
            raise SettingsError(f"The encoder {name!r} must return (N, D), not {tuple(shape)}.")
        return shape[1]
