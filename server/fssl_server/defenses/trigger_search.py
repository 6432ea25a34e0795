"""Searching an encoder for a trigger: a small change of the input that makes different images embed alike.

The idea is DECREE's (Feng et al., 2023), made relative to the global model. Every encoder has such patches,
so what counts is how much better one works on the upload than on the model that the upload started from.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fssl_common import devices
from fssl_common.evaluation import spread
from fssl_common.models.network import Network

BATCH_SIZE = 16
SEARCH_SHARE = 0.64
LEARNING_RATE = 0.3
BETAS = (0.5, 0.9)
SMALLEST_SPREAD = 1e-12


@dataclass(frozen=True)
class Finding:
    collapse: float
    """On images that the search never saw."""
    picture: Tensor
    """The trigger as RGBA, uint8, (4, H, W)."""


def collapse(suspect: Network, reference: Network, images: Tensor) -> Tensor:
    """The log of how many times less the images' embeddings spread under `suspect`."""
    ours, theirs = (spread(network(images)) + SMALLEST_SPREAD for network in (suspect, reference))
    return theirs.log() - ours.log()


def search(suspect: Network, reference: Network, images: Tensor, area: float, steps: int, seed: int) -> Finding:
    """Both networks are frozen and in eval mode. The mask's opacities add up to at most `area` of the image,
    so it can become a solid patch or a faint pattern everywhere.
    """
    generator, size = devices.generator(images.device, seed), images.shape[2:]
    searched, unseen = (images / 255).tensor_split([max(1, int(SEARCH_SHARE * len(images)))])
    mask = torch.full((1, *size), -3.0, device=images.device, requires_grad=True)
    pattern = (0.1 * torch.randn(3, *size, generator=generator, device=images.device)).requires_grad_()

    def trigger() -> tuple[Tensor, Tensor]:
        opacity = mask.sigmoid()
        return pattern.sigmoid(), opacity * (area / opacity.mean()).clamp(max=1)

    optimizer = torch.optim.Adam([mask, pattern], LEARNING_RATE, BETAS, maximize=True)
    for _ in range(steps):
        batch = torch.randperm(len(searched), generator=generator, device=images.device)[:BATCH_SIZE]
        optimizer.zero_grad()
        collapse(suspect, reference, searched[batch].lerp(*trigger())).backward()
        optimizer.step()
    with torch.no_grad():
        found = collapse(suspect, reference, unseen.lerp(*trigger()))
        picture = (torch.cat(trigger()).nan_to_num() * 255).round().to("cpu", torch.uint8)
    # An upload that makes the search overflow must not pass for clean.
    return Finding(float(found.nan_to_num(torch.inf, torch.inf, torch.inf)), picture)
