"""The directions in which ordinary pictures vary at each layer's input, and the part of an update that lies in them.

A backdoor must leave ordinary pictures alone, so it is cheapest in the directions that they do not use. What honest
training does to such pictures lies in those that they do.
"""

import functools
import math
from collections import defaultdict
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional

from fssl_common.hardening.views import mixed_views
from fssl_common.models.network import Network
from fssl_common.models.weights import Weights

VIEWS = 256
# Of each layer's input vectors. With more, its largest matrices would be slow to factor.
SAMPLES = 2048
PIXELS_PER_PASS = 64 * 64 * 64


class Familiar:
    """For a layer whose inputs have the second moment C, a change D of its weights becomes D C (C + c I)^-1.

    c is C's mean eigenvalue. So a direction of average use keeps half, and one that no picture uses keeps nothing.
    """

    def __init__(self, network: Network, images: Tensor, generator: torch.Generator) -> None:
        inputs = _layer_inputs(network, images, generator)
        # A change needs no more digits than the training that made it.
        precision = torch.bfloat16 if network.trains_in_bfloat16 else torch.float32
        self._bases = {name: _basis(torch.cat(inputs.pop(name), 1)).to(precision) for name in list(inputs)}
        self.names = list(self._bases)
        """Of the encoder's trained convolutions and linear layers."""

    def part(self, name: str, change: Tensor) -> Tensor:
        basis = self._bases[name]
        rows = change.to(basis).reshape(len(basis), -1, basis.shape[2])
        return (rows @ basis.mT @ basis).reshape(change.shape).to(change)

    def filtered(self, base: Weights, weights: Weights) -> Weights:
        """With only the familiar part of their change from `base`. Other tensors stay as they are."""
        return weights | {name: base[name] + self.part(name, weights[name] - base[name]) for name in self.names}


def _layer_inputs(network: Network, images: Tensor, generator: torch.Generator) -> dict[str, list[Tensor]]:
    """For each weight, samples of what it multiplies: (groups, samples, inputs)."""
    names: dict[Tensor, str] = {tensor: name for name, tensor in network.encoder_parameters().items()}
    passes = math.ceil(VIEWS / max(2, PIXELS_PER_PASS // images[0, 0].numel()))
    inputs: dict[str, list[Tensor]] = defaultdict(list)

    def keep(name: str, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        vectors = _vectors(layer, arguments[0], output)
        order = torch.randperm(vectors.shape[1], generator=generator, device=vectors.device)
        inputs[name].append(vectors[:, order[: SAMPLES // passes]].float())

    with ExitStack() as hooks:
        for layer in network.encoder.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and (name := names.get(layer.weight)):
                hooks.enter_context(layer.register_forward_hook(functools.partial(keep, name)))
        for _ in range(passes):
            network.embed(mixed_views(images, math.ceil(VIEWS / passes), generator))
    return inputs


def _vectors(layer: nn.Module, given: Tensor, output: Tensor) -> Tensor:
    if not isinstance(layer, nn.Conv2d):
        return given.reshape(1, -1, given.shape[-1])
    # From the sizes, since a layer may pad by a name such as "same", or in a forward of its own.
    sides = zip(output.shape[2:], layer.stride, layer.dilation, layer.kernel_size, given.shape[2:], strict=True)
    padding = [
        max(0, ((out - 1) * step + gap * (kernel - 1) + 2 - side) // 2) for out, step, gap, kernel, side in sides
    ]
    windows = functional.unfold(given, layer.kernel_size, layer.dilation, tuple(padding), layer.stride)
    return torch.unflatten(windows, 1, (layer.groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)


def _basis(samples: Tensor) -> Tensor:
    """B with B'B = C (C + c I)^-1. It has as many rows as there are samples or inputs, whichever are fewer."""
    samples = samples / samples.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30) * math.sqrt(samples.shape[2])
    if samples.shape[1] > samples.shape[2]:
        samples = torch.linalg.qr(samples, mode="r").R
    damped = samples @ samples.mT + torch.eye(samples.shape[1], device=samples.device)
    basis: Tensor = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(damped).L, samples, upper=False)
    return basis
