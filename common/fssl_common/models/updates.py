"""Half-size uploads for thin links. A change is far smaller than its weight, so it loses far less to rounding."""

import torch

from fssl_common.models.weights import Weights


def halved(weights: Weights, base: Weights) -> Weights:
    """Each matrix or kernel as its change in bfloat16. Vectors stay whole, since a variance must not round below 0."""
    large = [name for name, tensor in weights.items() if tensor.ndim > 1 and tensor.dtype == torch.float32]
    return weights | {name: (weights[name].cpu() - base[name]).bfloat16() for name in large}


def restored(sent: Weights, base: Weights) -> Weights:
    """Whatever does not fit `base` stays as it is, for admission to name."""
    changes = [
        name
        for name, tensor in base.items()
        if name in sent and (sent[name].dtype, sent[name].shape) == (torch.bfloat16, tensor.shape)
    ]
    return sent | {name: base[name] + sent[name] for name in changes if base[name].dtype == torch.float32}
