"""The kNN monitor (Wu et al., 2018): judges an encoder without training anything."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fssl_common.data.images import Examples
from fssl_common.models.network import Network

VOTE_TEMPERATURE = 0.5


def knn_votes(queries: Tensor, bank: Tensor, labels: Tensor, neighbours: int) -> Tensor:
    """(queries, classes): each of the nearest rows of `bank` votes with exp(cosine / 0.5)."""
    bank = functional.normalize(bank)
    classes = int(labels.max()) + 1
    # Where the neighbours outnumber a class's images, the other classes would outvote it.
    neighbours = max(1, min(neighbours, len(bank) // len(labels.unique())))
    votes = []
    for part in functional.normalize(queries).split(1024):
        cosines, nearest = (part @ bank.T).topk(neighbours)
        tally = torch.zeros(len(part), classes, device=bank.device)
        votes.append(tally.scatter_add_(1, labels[nearest], (cosines / VOTE_TEMPERATURE).exp()))
    return torch.cat(votes)


def knn_classifier(network: Network, labelled: Examples, neighbours: int) -> Callable[[Tensor], Tensor]:
    bank, labels = network.embed(labelled.images), labelled.labels.to(network.device)
    return lambda images: knn_votes(network.embed(images), bank, labels, neighbours).argmax(1).cpu()


def spread(embeddings: Tensor) -> Tensor:
    """One minus the squared length of the mean unit embedding: 0 where all images embed alike."""
    return functional.normalize(embeddings, dim=-1).var(-2, correction=0).sum(-1)


def drift(unit: Tensor, earlier: Tensor, earlier_spread: Tensor) -> float:
    """How far unit embeddings have moved, in standard deviations of the earlier ones."""
    distance = (unit - earlier).norm(dim=1).mean()
    return float((distance / earlier_spread.sqrt()).nan_to_num(torch.inf, torch.inf)) if distance else 0.0


def share(hits: Tensor) -> float | None:
    """The share of true values, or None where there are no values."""
    return int(hits.sum()) / len(hits) if len(hits) else None
