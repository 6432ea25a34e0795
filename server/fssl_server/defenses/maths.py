"""Arithmetic that several rules share."""

import torch
from torch import Tensor

from fssl_common.weights import Weights
from fssl_server.round import Round

# Differences below this, between numbers near 1, are rounding and not evidence.
ROUNDING = 1e-9


def median(values: Tensor, dim: int = 0) -> Tensor:
    """Averages the two middle values of an even count, which torch.median does not."""
    return values.quantile(0.5, dim=dim)


def divide(top: Tensor, bottom: Tensor, otherwise: float = 0) -> Tensor:
    return torch.where(bottom > 0, top / bottom, otherwise)


def cosines(gram: Tensor) -> Tensor:
    """The cosine with a zero vector is 0."""
    norms = gram.diagonal().sqrt()
    return divide(gram, torch.outer(norms, norms)).clamp(-1, 1)


def squared_distances(gram: Tensor) -> Tensor:
    squares = gram.diagonal()
    return (squares[:, None] + squares[None] - 2 * gram).clamp(min=0)


def clip_factors(norms: Tensor, bound: Tensor | float) -> Tensor:
    """What scales each update down to `bound`, and 1 for those within it."""
    return torch.where(norms > bound, bound / norms, 1)


def ranks(values: Tensor) -> Tensor:
    """0 for the smallest along the last dimension. Ties go to the lower client id."""
    return values.argsort(dim=-1, stable=True).argsort(dim=-1)


def trimmed_mean(round: Round, trim: int) -> tuple[Weights, Tensor]:
    """Per coordinate, the mean without the `trim` largest and smallest; and how often each upload was used."""
    combined = {name: torch.empty(round.base[name].shape) for name in round.real_valued}
    used = torch.zeros(len(round), dtype=torch.float64)
    for block in round.blocks(round.real_valued):
        values, order = block.updates.sort(dim=0, stable=True)
        middle = slice(trim, len(round) - trim)
        combined[block.name].view(-1)[block.span] = block.base + values[middle].mean(0)
        used += order[middle].flatten().bincount(minlength=len(round)).cpu()
    return round.complete(combined, round.uploads), used / used.sum()
