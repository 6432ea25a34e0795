"""Preprocessing, encoder and head as one module."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, Self, get_args

import torch
from torch import Tensor, nn

from fssl_common import registry
from fssl_common.errors import SettingsError
from fssl_common.models.lora import add_adapters
from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_common.settings.plan import ModelSettings, Precision

# Bounds the activations of one inference pass: 512 images of 32 pixels.
PIXELS_PER_PASS = 512 * 32 * 32
# Parameters. On a CPU, a smaller model spends most of a step outside its matrix products.
BFLOAT16_GAINS_ABOVE = 1_000_000

Sharing = Literal["shared", "frozen", "local"]


class Network(nn.Module):
    """Called on RGB images (N, 3, H, W), uint8 or floats in 0..1, it returns the encoder's embeddings.

    It normalizes the images itself. `encoder` is the architecture, and `head` is what the task puts on top of it.

    Example:
        >>> import fssl, torch
        >>> network = fssl.Network(torch.nn.Flatten(), mean=[0.5] * 3, std=[0.5] * 3)
        >>> network.embed(torch.full((1, 3, 1, 1), 255, dtype=torch.uint8))
        tensor([[1., 1., 1.]])
    """

    mean: Tensor
    std: Tensor
    settings: ModelSettings
    features: int
    """The length of an embedding."""
    local: nn.Module | None = None
    """What the task keeps at a client. It is no part of the state dict."""
    precision: Precision = "float32"
    trains_in_bfloat16 = False

    def __init__(self, encoder: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1), persistent=False)
        self.encoder = encoder
        self.head: nn.Module = nn.Identity()
        self.layout = torch.contiguous_format
        self.sharing: dict[str, Sharing] = {}
        """For each tensor. Of tied ones, it has only the first name."""
        self.ties: dict[str, str] = {}
        """Each later name of a tied tensor, and its first."""

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def on(self, device: torch.device) -> Self:
        if self.layout == torch.channels_last:
            return self.to(device, memory_format=self.layout)  # type: ignore[call-overload,no-any-return]
        return self.to(device)

    def forward(self, images: Tensor) -> Tensor:
        embeddings: Tensor = self.encoder(self.normalized(images))
        return embeddings

    def normalized(self, images: Tensor) -> Tensor:
        pixels = images / 255 if images.dtype == torch.uint8 else images
        return ((pixels - self.mean) / self.std).contiguous(memory_format=self.layout)

    def use_precision(self, precision: Precision) -> Self:
        """For training on the device that it is on."""
        gains = self.device.type != "cpu" or sum(map(torch.numel, self.parameters())) > BFLOAT16_GAINS_ABOVE
        automatic = precision == "auto" and gains and devices.has_bfloat16(self.device)
        self.precision, self.trains_in_bfloat16 = precision, automatic or precision == "bfloat16"
        return self

    def training_precision(self) -> AbstractContextManager[object]:
        """For a forward pass in training. bfloat16 needs no loss scaling, and so no host sync."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.trains_in_bfloat16 else nullcontext()

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """Embeddings (N, D) in float32 on the network's device. Leaves the network in eval mode."""
        self.eval()
        batch = max(1, PIXELS_PER_PASS // (images.shape[2] * images.shape[3]))
        return torch.cat([self(part.to(self.device)) for part in images.split(batch)])

    def train(self, mode: bool = True) -> Self:
        """A BatchNorm layer whose statistics are frozen stays in eval mode."""
        super().train(mode)
        for name, layer in self.named_modules() if mode else ():
            if self.sharing.get(f"{name}.running_mean") == "frozen":
                layer.eval()
        return self

    def snapshot(self) -> Weights:
        """A copy of the weights on the CPU."""
        state = self.state_dict()
        return {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in state.items()}

    def declare(self, sharing_of: Callable[[str], Sharing] = lambda name: "shared") -> Self:
        """Settles which tensors travel. A parameter that needs no gradient is frozen in any case."""
        firsts: dict[int, str] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if (first := firsts.setdefault(id(tensor), name)) != name:
                self.ties[name] = first
                continue
            is_parameter = isinstance(tensor, nn.Parameter)
            self.sharing[name] = "frozen" if is_parameter and not tensor.requires_grad else sharing_of(name)
            if self.sharing[name] not in get_args(Sharing):
                raise SettingsError(
                    f"A tensor is shared, frozen or local, and not {self.sharing[name]!r} as {name} is."
                )
            if is_parameter and self.sharing[name] == "frozen":
                tensor.requires_grad_(False)
        return self

    def part(self, weights: Mapping[str, Tensor], *kinds: Sharing) -> Weights:
        return {name: weights[name] for name, kind in self.sharing.items() if kind in kinds}

    def whole(self, *parts: Mapping[str, Tensor]) -> Weights:
        """Later parts win."""
        weights = {name: tensor for part in parts for name, tensor in part.items()}
        return weights | {name: weights[first] for name, first in self.ties.items()}

    def encoder_parameters(self) -> dict[str, nn.Parameter]:
        """The trainable ones, under their names in the state dict."""
        ours = set(self.encoder.parameters())
        return {name: tensor for name, tensor in self.named_parameters() if tensor in ours and tensor.requires_grad}


def frozen_copy(network: Network, weights: Weights) -> Network:
    twin = copy.deepcopy(network).eval().requires_grad_(False)
    twin.load_state_dict(weights)
    return twin


def build_network(settings: ModelSettings) -> Network:
    name, size = settings.encoder, settings.image_size
    factory = registry.load("encoder", name)
    try:
        encoder = factory(image_size=size) if "image_size" in inspect.signature(factory).parameters else factory()
    except TypeError as error:
        raise SettingsError(
            f"The encoder {name!r} must be a function of `image_size`, or of nothing: {error}"
        ) from error
    if not isinstance(encoder, nn.Module):
        raise SettingsError(f"The encoder {name!r} must return a torch.nn.Module, not {type(encoder).__name__}.")
    if settings.lora:
        add_adapters(encoder, settings.lora)
    network = Network(encoder, settings.mean, settings.std)
    # The first layout is faster, but an encoder that calls `view` on its activations cannot take it.
    for network.layout in (torch.channels_last, torch.contiguous_format):
        try:
            shape = network.embed(torch.zeros(1, 3, size, size)).shape
            break
        except (RuntimeError, AssertionError) as error:
            if network.layout == torch.contiguous_format:
                raise SettingsError(f"The encoder {name!r} cannot take {size}-pixel images: {error}") from error
    if len(shape) != 2:
        raise SettingsError(f"The encoder {name!r} must return (N, D), not {tuple(shape)}.")
    network.settings, network.features = settings, shape[1]
    return network
