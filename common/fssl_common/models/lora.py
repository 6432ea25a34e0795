"""Low-rank adapters (Hu et al., 2022): beside each frozen linear layer, a product of two thin matrices is trained."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn import functional

from fssl_common.errors import SettingsError
from fssl_common.models.weights import Weights

DOWN, UP = "lora_down.weight", "lora_up"


class AdaptedLinear(nn.Module):
    """The layer's own tensors keep their names, so that published weights load as they are."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.lora_down = nn.Linear(layer.in_features, rank, bias=False)
        self.lora_up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, inputs: Tensor) -> Tensor:
        change: Tensor = self.lora_down(inputs) @ self.lora_up.T
        return functional.linear(inputs, self.weight, self.bias) + change


def add_adapters(encoder: nn.Module, rank: int) -> None:
    """In place. Subclasses of Linear are left alone: PyTorch's own attention reads their weights directly."""
    layers = {name: layer for name, layer in encoder.named_modules() if name and type(layer) is nn.Linear}
    if not layers:
        raise SettingsError("model.lora adapts linear layers, and this encoder has none. Use model.frozen.")
    for name, layer in layers.items():
        encoder.set_submodule(name, AdaptedLinear(layer, rank))


def is_adapter(name: str) -> bool:
    return name.endswith((f".{DOWN}", f".{UP}"))


def merged(weights: Mapping[str, Tensor]) -> Weights:
    """Those of the plain architecture that computes the same."""
    plain = dict(weights)
    for layer in (name.removesuffix(UP) for name in weights if name.endswith(f".{UP}")):
        with suppress(KeyError, RuntimeError):  # An adapter that does not fit stays, and is named as unknown.
            plain[f"{layer}weight"] = weights[f"{layer}weight"] + weights[layer + UP] @ weights[layer + DOWN]
            del plain[layer + UP], plain[layer + DOWN]
    return plain
