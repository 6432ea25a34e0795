"""BatchNorm statistics that follow an upload's parameters, and not the look of its sender's images."""

import copy
from dataclasses import replace

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fssl_common.models.weights import Weights
from fssl_server.defenses.round import Round, Upload

MOST_IMAGES = 100


def with_neutral_statistics(round: Round, upload: Upload) -> Upload | None:
    """The global statistics, moved as far as the upload's parameters move them on the server's images.

    None where the encoder has no statistics, or they overflow.
    """
    before, after = _measured(round, round.base), _measured(round, upload.weights)
    neutral = {}
    for layer, (mean, variance) in after.items():
        (old_mean, old_variance), means, variances = before[layer], f"{layer}.running_mean", f"{layer}.running_var"
        neutral[means] = round.base[means] + mean - old_mean
        neutral[variances] = round.base[variances] * variance / old_variance
    usable = neutral and all(tensor.isfinite().all() for tensor in neutral.values())
    return replace(upload, weights={**upload.weights, **neutral}) if usable else None


@torch.no_grad()
def _measured(round: Round, weights: Weights) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    network = copy.deepcopy(round.network).eval()
    network.load_state_dict(weights)
    statistics = {}
    layers = set(network.encoder.modules())
    for name, layer in network.named_modules():
        if (
            layer in layers
            and isinstance(layer, _BatchNorm)
            and network.sharing.get(f"{name}.running_mean") == "shared"
        ):
            assert layer.running_mean is not None and layer.running_var is not None
            layer.train().momentum = 1
            statistics[name] = layer.running_mean, layer.running_var, layer.eps
    network(round.images[:MOST_IMAGES])
    return {name: (mean.cpu(), variance.cpu() + eps) for name, (mean, variance, eps) in statistics.items()}
