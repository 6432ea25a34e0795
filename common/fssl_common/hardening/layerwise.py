"""Holding every layer to what it made of plain pictures.

A few embeddings say too little about a large encoder, which can fit them and forget the rest. Each place in each layer
says much more.
"""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fssl_common.models.network import Network


def layer_gap(student: Network, teacher: Network, pixels: Tensor) -> Tensor:
    """The squared difference over the variance, as a mean over the layers that hold a matrix or a kernel."""
    gaps = [
        (ours - theirs).square().mean() / (ours.detach().var() + theirs.var() + 1e-12)
        for ours, theirs in zip(_outputs(student, pixels), _outputs(teacher, pixels), strict=True)
    ]
    return torch.stack(gaps).mean() if gaps else pixels.new_zeros(())


def _outputs(network: Network, pixels: Tensor) -> list[Tensor]:
    outputs: list[Tensor] = []

    def keep(layer: nn.Module, arguments: object, output: object) -> None:
        if isinstance(output, Tensor):  # A copy, since the next layer may work in place.
            outputs.append(output.to(torch.float32, copy=True))

    with ExitStack() as hooks, network.training_precision():
        for layer in network.encoder.modules():
            if any(tensor.ndim > 1 for tensor in layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_hook(keep))
        network(pixels)
    return outputs
