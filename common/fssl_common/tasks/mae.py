from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fssl_common.data.images import Examples
from fssl_common.errors import SettingsError
from fssl_common.models.network import Network
from fssl_common.settings.plan import Augmentation
from fssl_common.tasks.augment import augment
from fssl_common.tasks.base import Task

HEAD_WIDTH = 32


def patches_of(pixels: Tensor, side: int) -> Tensor:
    """(N, patches, values), in reading order."""
    return functional.unfold(pixels, side, stride=side).transpose(1, 2)


def reconstruction_loss(predicted: Tensor, patches: Tensor) -> Tensor:
    """Each patch is first brought to a mean of 0 and a variance of 1."""
    wanted = (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6).sqrt()
    return functional.mse_loss(predicted.float(), wanted)


class Decoder(nn.Module):
    def __init__(self, encoder: Any, width: int, depth: int) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.embed = nn.Linear(encoder.embed_dim, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.places = nn.Parameter(0.02 * torch.randn(encoder.patch_embed.num_patches, width))
        self.blocks = nn.Sequential(*(Block(width, width // HEAD_WIDTH, qkv_bias=True) for _ in range(depth)))
        self.pixels = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * encoder.patch_embed.patch_size[0] ** 2))

    def forward(self, tokens: Tensor, shown: Tensor, hidden: Tensor) -> Tensor:
        """The values of the `hidden` patches. `tokens` end with those of the `shown` ones."""
        places = functional.pad(self.places[shown], (0, 0, tokens.shape[1] - shown.shape[1], 0))
        both = torch.cat([self.embed(tokens) + places, self.mask_token + self.places[hidden]], 1)
        predicted: Tensor = self.pixels(self.blocks(both)[:, tokens.shape[1] :])
        return predicted


class Mae(Task):
    """For a ViT: most of a picture's patches are hidden, and a small decoder paints them back (He et al., 2022)."""

    hidden_share: float = Field(default=0.75, gt=0, lt=1)
    """Of the patches."""
    decoder_width: int = Field(default=64, ge=HEAD_WIDTH, le=2048, multiple_of=HEAD_WIDTH)
    """The length of a token in the decoder."""
    decoder_depth: int = Field(default=2, ge=1, le=16)
    """The decoder's transformer blocks."""
    smallest_crop: PositiveFloat = Field(default=0.2, le=1)
    """Of a view, as a share of the picture's area."""

    def head_for(self, network: Network) -> nn.Module:
        from timm.models.vision_transformer import VisionTransformer

        if not isinstance(encoder := network.encoder, VisionTransformer):
            raise SettingsError("The task mae needs a plain ViT, such as model.encoder=timm:vit_tiny_patch16_224.")
        if encoder.patch_embed.num_patches < 2:
            raise SettingsError("The task mae needs several patches in a picture. Raise model.image_size.")
        return Decoder(encoder, self.decoder_width, self.decoder_depth)

    def loss(self, network: Network, batch: Examples, generator: torch.Generator) -> Tensor:
        encoder: Any = network.encoder
        views = augment(batch.images, Augmentation(crop_area=(self.smallest_crop, 1), jitter=0, grey=0), generator)
        count, extra = encoder.patch_embed.num_patches, encoder.num_prefix_tokens
        order = torch.rand(len(views), count, generator=generator, device=views.device).argsort(1)
        shown, hidden = order.tensor_split([max(1, int(count * (1 - self.hidden_share)))], 1)

        def hide(_: nn.Module, __: object, tokens: Tensor) -> Tensor:
            return torch.cat([tokens[:, :extra], tokens[:, extra:].take_along_dim(shown[..., None], 1)], 1)

        pixels = network.normalized(views)
        with network.training_precision(), encoder.patch_drop.register_forward_hook(hide):
            predicted = network.head(encoder.forward_features(pixels), shown, hidden)
        patches = patches_of(pixels, encoder.patch_embed.patch_size[0])
        return reconstruction_loss(predicted, patches.take_along_dim(hidden[..., None], 1))
