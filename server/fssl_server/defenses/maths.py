"""Arithmetic that several rules share."""

import torch
from torch import Tensor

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
