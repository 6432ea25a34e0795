"""Marks on pictures. A stamp is RGBA in 0..1, as (4, H, W): a pattern, and how much of each pixel it hides."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

FINEST_CELLS = 32
SIDES, FILM_OPACITIES, FILM_SHARE = (0.1, 0.6), (0.05, 0.35), 0.25
# A rectangle's place is drawn from this much beyond the picture and then pushed back, so many touch an edge.
OVERHANG = 0.3
LARGEST_CHANNEL_MIX = 0.3


def stamped(pixels: Tensor, stamp: Tensor) -> Tensor:
    """`pixels` are floats in 0..1."""
    return pixels.lerp(*stamp.split(3, dim=-3))


def colour_filtered(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """Each through a random colour matrix: a change of the whole picture, which no stamp can make."""
    mix = torch.rand(len(pixels), 3, 3, generator=generator, device=pixels.device) * 2 - 1
    return (pixels + LARGEST_CHANNEL_MIX * (mix @ pixels.flatten(2)).view_as(pixels)).clamp(0, 1)


def from_logits(logits: Tensor, size: Sequence[int], area: float) -> Tensor:
    """Its opacities add up to at most `area` of the picture: a solid patch, or a faint film."""
    colours, opacity = functional.interpolate(logits[None], size)[0].sigmoid().split(3)
    return torch.cat([colours, opacity * (area / opacity.mean()).clamp(max=1)])


def drawn(count: int, size: Sequence[int], generator: torch.Generator) -> Tensor:
    """(count, 4, H, W): rectangles and films, each of random colours in 1 to 32 cells a side."""
    device = generator.device
    colours = torch.rand(count, 3, FINEST_CELLS, FINEST_CELLS, generator=generator, device=device)
    fineness, kind, opacity, *shape = torch.rand(7, count, 1, 1, 1, generator=generator, device=device)
    cover = torch.ones((), device=device)
    cells = 2 ** (fineness * FINEST_CELLS.bit_length()).floor()
    for dim, length, side, place in zip((2, 3), size, shape[:2], shape[2:], strict=True):
        along = ((torch.arange(length, device=device) + 0.5) / length).view(-1, *[1] * (3 - dim))
        colours = colours.take_along_dim((along * cells).long(), dim)
        side = SIDES[0] + (SIDES[1] - SIDES[0]) * side
        start = (place * (1 + 2 * OVERHANG) - OVERHANG).clamp(0, 1) * (1 - side)
        cover = cover * ((start <= along) & (along < start + side))
    film = FILM_OPACITIES[0] + (FILM_OPACITIES[1] - FILM_OPACITIES[0]) * opacity
    return torch.cat([colours, torch.where(kind < FILM_SHARE, film, cover)], 1)
