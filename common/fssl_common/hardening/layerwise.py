"""Holding every layer to what it made of plain pictures.

A few embeddings say too little about a large encoder, which can fit them and forget the rest. Each place in each layer
says much more.
"""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fssl_common.models.network import Network


def layer_gap(student: Network, teacher: Network, pixels: Tensor) -> Tensor:
    """The squared difference over the variance, as a mean over the convolutions and linear layers."""
    gaps = [
        (ours - theirs).square().mean() / (ours.detach().var() + theirs.var() + 1e-12)
        for ours, theirs in zip(_outputs(student, pixels), _outputs(teacher, pixels), strict=True)
    ]
    return torch.stack(gaps).mean() if gaps else pixels.new_zeros(())


def _outputs(network: Network, pixels: Tensor) -> list[Tensor]:
    outputs: list[Tensor] = []
    with ExitStack() as hooks, network.training_precision():
        for layer in network.encoder.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output: outputs.append(output.float())))
        network(pixels)
    return outputs
