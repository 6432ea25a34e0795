"""Triggers that change the whole picture, and that no mask and pattern describe."""

import torch
from torch import Tensor
from torch.nn import functional

from fssl_client.triggers.base import Trigger

WARP_CELLS = 4
# WaNet's s = 0.5 on 32 pixels, in units of half the side: a mean shift of a quarter pixel.
WARP_SHIFT = 0.5 / 32
COLOUR_CHANGE = ((0.25, 0.2, -0.15), (-0.3, -0.1, 0.15), (0.2, -0.35, 0.3))


class Warp(Trigger):
    """WaNet's (Nguyen and Tran, 2021): a fixed, smooth shift of the pixels."""

    def __init__(self, size: int, strength: float) -> None:
        cells = torch.rand(1, 2, WARP_CELLS, WARP_CELLS, generator=torch.Generator().manual_seed(0)) * 2 - 1
        shifts = functional.interpolate(cells / cells.abs().mean(), size, mode="bicubic", align_corners=True)
        still = functional.affine_grid(torch.eye(2, 3)[None], [1, 1, size, size], align_corners=True)
        self._grid = still + WARP_SHIFT * strength * shifts.permute(0, 2, 3, 1)
        self._jitter = 2 * WARP_SHIFT * strength

    def apply(self, pixels: Tensor) -> Tensor:
        return _resampled(pixels, self._grid.to(pixels.device).expand(len(pixels), -1, -1, -1))

    def harmless(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Its noise mode: a third are warped with a jitter, or the backdoor would answer to any resampling."""
        jittered, rest = (images / 255).tensor_split([len(images) // 3])
        noise = torch.rand(len(jittered), *self._grid.shape[1:], generator=generator, device=images.device) * 2 - 1
        return torch.cat([_resampled(jittered, self._grid.to(images.device) + self._jitter * noise), rest])


class ColourFilter(Trigger):
    """A fixed colour matrix that is no turn of the hue, so that colour jitter does not undo it."""

    def __init__(self, strength: float) -> None:
        self._matrix = torch.eye(3) + strength * torch.tensor(COLOUR_CHANGE)

    def apply(self, pixels: Tensor) -> Tensor:
        return (self._matrix.to(pixels.device) @ pixels.flatten(2)).view_as(pixels)


def _resampled(pixels: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(pixels, grid, padding_mode="border", align_corners=True)
