"""SimCLR's augmentations on a whole batch, with separate random parameters for each image.

Crop, flip, rotation and shift are one affine resampling; saturation, hue and grey are one colour matrix.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from fssl_common.settings.plan import Augmentation


def augment(images: Tensor, settings: Augmentation, generator: torch.Generator) -> Tensor:
    """From uint8 images (N, 3, H, W) to one random view of each, as floats in 0..1."""
    draws = torch.rand(14, len(images), generator=generator, device=images.device)
    return recolour(reframe(images / 255, settings, draws[:8]), settings, draws[8:])


def reframe(pixels: Tensor, settings: Augmentation, draws: Tensor) -> Tensor:
    """`draws` is (8, N), uniform in 0..1."""
    aspect, left, top, angle, shift_x, shift_y = draws[2:] * 2 - 1
    smallest, largest = settings.crop_area
    side = (smallest + (largest - smallest) * draws[0]).sqrt()
    stretch = settings.crop_aspect ** (aspect / 2)
    width, height = (torch.minimum(s, side.clamp(min=1)) for s in (side * stretch, side / stretch))
    centre_x = left * (1 - width) + 2 * settings.shift * shift_x
    centre_y = top * (1 - height) + 2 * settings.shift * shift_y
    width = torch.where(draws[1] < settings.flip, -width, width)
    angle = angle * math.radians(settings.rotate)
    cos, sin = angle.cos(), angle.sin()
    affine = torch.stack([width * cos, width * sin, -height * sin, height * cos, centre_x, centre_y], dim=1)
    count, _, rows, columns = pixels.shape
    grid = _pixel_centres(rows, columns, pixels.device) @ affine.view(count, 3, 2)
    return functional.grid_sample(
        pixels, grid.view(count, rows, columns, 2), padding_mode="border", align_corners=False
    )


def recolour(pixels: Tensor, settings: Augmentation, draws: Tensor) -> Tensor:
    """`draws` is (6, N), uniform in 0..1. Brightness, contrast, saturation and hue apply in that order."""
    draws = draws[:, :, None, None]
    brightness, contrast, saturation, hue = (draws[2:] * 2 - 1) * (draws[0] < settings.jitter)
    luma, chroma, turned_chroma = _colour_parts(pixels.device)
    flat = (pixels.flatten(2) * (1 + settings.brightness * brightness)).clamp_(0, 1)
    mean_luma = luma[:1] @ flat.mean(2, keepdim=True)
    contrast = settings.contrast * contrast
    flat = flat.mul_(1 + contrast).sub_(mean_luma * contrast).clamp_(0, 1)
    colourfulness = (1 + settings.saturation * saturation) * (draws[1] >= settings.grey)
    turn = 2 * math.pi * settings.hue * hue
    matrix = luma + colourfulness * (turn.cos() * chroma + turn.sin() * turned_chroma)
    return torch.bmm(matrix, flat).clamp_(0, 1).view_as(pixels)


@cache
def _pixel_centres(rows: int, columns: int, device: torch.device) -> Tensor:
    """(x, y, 1) of each pixel, in -1..1."""
    y, x = torch.meshgrid(*((torch.arange(n) * 2 + 1) / n - 1 for n in (rows, columns)), indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], dim=-1).view(-1, 3).to(device)


@cache
def _colour_parts(device: torch.device) -> Tensor:
    """RGB matrices that keep the luma, the chroma, and the chroma turned by 90 degrees, in YIQ space."""
    to_yiq = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
    parts = torch.zeros(3, 3, 3)
    parts[0, 0, 0] = parts[1, 1, 1] = parts[1, 2, 2] = parts[2, 1, 2] = 1
    parts[2, 2, 1] = -1
    return (to_yiq.inverse() @ parts @ to_yiq).to(device)
