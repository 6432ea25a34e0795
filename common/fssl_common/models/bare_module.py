"""Any module as a Network, under its own tensor names."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fssl_common.errors import DataError, SettingsError, unknown_name
from fssl_common.models.network import Network


def copy_of(module: nn.Module) -> nn.Module:
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise SettingsError("Give the module as it was before TorchScript, whose layers cannot be watched.")
    try:
        return copy.deepcopy(module)
    except (RuntimeError, TypeError) as error:
        raise SettingsError(f"The module must allow copy.deepcopy, and does not: {error}") from error


class BareModule(Network):
    """Defenses work on RGB pixels in 0..1. This turns those back into what the module takes."""

    def __init__(self, module: nn.Module, low: Tensor, high: Tensor, embedding: str = "") -> None:
        """`low` and `high` are the module's inputs for black and for white, in each of its channels."""
        super().__init__(copy_of(module), (-low / (high - low)).tolist(), (1 / (high - low)).tolist())
        self._embedding = embedding

    def forward(self, images: Tensor) -> Tensor:
        pixels = images / 255 if images.dtype == torch.uint8 else images
        pixels = pixels.mean(1, keepdim=True) if self.mean.shape[1] == 1 else pixels
        dtype = next(self.encoder.parameters()).dtype
        outputs = []
        with self.encoder.get_submodule(self._embedding).register_forward_hook(lambda *call: outputs.append(call[2])):
            self.encoder(((pixels - self.mean) / self.std).to(dtype).contiguous())
        if not isinstance(output := outputs[-1] if outputs else None, Tensor):
            giver = f"The layer {self._embedding!r}" if self._embedding else "The module"
            problem = f"{giver} must return a tensor of embeddings, not a {type(output).__name__}."
            raise SettingsError(f"{problem} `embedding` can name a layer that does.")
        return output.reshape(len(images), -1).float()

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        yield from self.encoder.named_modules(*arguments, **options)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.encoder.state_dict(*arguments, **options)

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        return self.encoder.load_state_dict(state_dict, *arguments, **options)


def wrap(module: nn.Module, images: Tensor | None, device: torch.device, embedding: str = "") -> tuple[Network, Tensor]:
    """The module as a Network, and the images as its RGB pixels. `embedding` names the layer whose output counts."""
    if not isinstance(module, nn.Module) or not any(parameter.requires_grad for parameter in module.parameters()):
        raise SettingsError("Give a torch.nn.Module whose trained parameters have requires_grad=True.")
    if embedding not in (layers := dict(module.named_modules())):
        raise unknown_name("layer", embedding, list(filter(None, layers)))
    try:
        images = torch.zeros(0, 3, 1, 1).byte() if images is None else torch.as_tensor(images).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"Give the images as one tensor or array, not a {type(images).__name__}.") from error
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise DataError(f"Give the images as (N, 3, H, W) or (N, 1, H, W), not {tuple(images.shape)}.")
    low, high = torch.zeros(images.shape[1]), torch.ones(images.shape[1])
    if images.dtype != torch.uint8:
        if not (images.is_floating_point() and images.isfinite().all() and len(images)):
            raise DataError("Give the images as uint8, or as the finite floats that the module takes.")
        low, high = low.minimum(images.amin((0, 2, 3)).float()), high.maximum(images.amax((0, 2, 3)).float())
        images = ((images - low[:, None, None]) / (high - low)[:, None, None] * 255).round().byte()
    network, pixels = (
        BareModule(module, low, high, embedding).on(device).declare(),
        images.expand(-1, 3, -1, -1).to(device),
    )
    if isinstance(module, Network):  # Somebody else's module may not bear bfloat16.
        network.use_precision(module.precision)
    try:
        if len(pixels):
            network.embed(pixels[:2])
    except RuntimeError as error:
        raise DataError(f"The module cannot take images of {tuple(images.shape[1:])}: {error}") from error
    return network, pixels
