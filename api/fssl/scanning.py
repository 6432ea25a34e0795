"""Looking for a backdoor in one finished encoder, and taking it out."""

import copy
import logging
from typing import TypeVar

import torch
from torch import Tensor, nn

from fssl_common.errors import SettingsError
from fssl_common.models.bare_module import copy_of, wrap
from fssl_common.models.network import Network
from fssl_common.runtime import devices
from fssl_common.settings.base import DeviceName, Settings, validate
from fssl_server.defenses import finished
from fssl_server.defenses.finished import ScanResult

__all__ = ["ScanResult", "repair", "scan"]

log = logging.getLogger(__name__)

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class _Settings(Settings):
    device: DeviceName


def scan(module: nn.Module, images: Tensor, embedding: str = "", device: str = "auto", seed: int = 0) -> ScanResult:
    """Searches an encoder for a trigger. The result has `suspect`, `confidence`, `score` and `evidence`.

    Args:
        module: Any encoder. It is not changed.
        images: About 100, and at least 32, of the kind that it is used on. Their form is as for `Aggregator`.
        embedding: For a classifier, the layer whose output is the embedding.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        seed: Of the search. Another one is a second try.

    Raises:
        FsslError: The module cannot take the images, or there are too few.

    Example:
        >>> import fssl, torch
        >>> module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten())
        >>> fssl.scan(module, torch.rand(32, 3, 8, 8)).suspect
        False
    """
    with torch.inference_mode(False):
        return finished.scan(*_wrapped(module, images, embedding, device), seed)


def repair(module: AnyModule, images: Tensor, embedding: str = "", device: str = "auto", seed: int = 0) -> AnyModule:
    """A copy of the encoder that has been taught to ignore marks on pictures. The arguments are as for `scan`.

    It logs a warning if a scan still suspects the result.

    Raises:
        FsslError: As `scan` does.

    Example:
        >>> import fssl, torch
        >>> module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten())
        >>> fssl.repair(module, torch.rand(32, 3, 8, 8))(torch.rand(1, 3, 8, 8)).shape
        torch.Size([1, 144])
    """
    with torch.inference_mode(False):
        result, repaired = finished.repair(*_wrapped(module, images, embedding, device), seed), copy.deepcopy(module)
    if result.after.suspect:
        log.warning("The repair was not enough. %s", result.after)
    repaired.load_state_dict(result.network.state_dict())
    return repaired


def _wrapped(module: nn.Module, images: Tensor, embedding: str, device: str) -> tuple[Network, Tensor]:
    """A finished encoder is often frozen, and a backdoor may lie in any of its layers."""
    if not isinstance(module, nn.Module):
        raise SettingsError(f"Give a torch.nn.Module, not a {type(module).__name__}. fssl.load_encoder reads a file.")
    chosen = devices.usable_devices(validate(_Settings, {"device": device}).device)[0]
    return wrap(copy_of(module).requires_grad_(), images, chosen, embedding)
