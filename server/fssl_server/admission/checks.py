"""Checks on one upload's content, before any defense sees it."""

import math
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fssl_common.models.network import Network
from fssl_common.models.weights import Weights, layout_mismatch
from fssl_server.admission.bounds import change, size, smallest_size
from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.defenses.round import Upload, is_variance
from fssl_server.settings import Bounds

HEADER_ALLOWANCE = 1 << 16


def _header_bytes(content: bytes) -> int:
    return int.from_bytes(content[:8], "little")


def _refuse(reason: str) -> Refusal:
    return Refusal(Cause.MALFORMED, reason)


class Admission:
    """Not for two threads at once: it has one scratch network."""

    def __init__(self, network: Network, images: Tensor, bounds: Bounds, model_file: bytes) -> None:
        self._network, self._images, self._bounds = network, images[:2], bounds
        # Room for another writer's spacing and metadata. safetensors itself would parse 100 MB.
        self._max_header = 2 * _header_bytes(model_file) + HEADER_ALLOWANCE
        self._min_size = len(model_file) - _header_bytes(model_file)

    def check_claims(self, size: int, samples: int) -> None:
        """What can be refused before the first byte of weights."""
        if samples <= 0:
            raise _refuse(f"the sample count must be positive, not {samples}")
        if not self._min_size <= size <= self._min_size + self._max_header:
            limits = f"{self._min_size} to {self._min_size + self._max_header}"
            raise _refuse(f"an upload of this model has {limits} bytes, not {size}")

    def read(self, client: str, samples: int, path: Path, base: Weights) -> Upload:
        """The upload, mapped, if it passes."""
        with path.open("rb") as file:
            if _header_bytes(file.read(8)) > self._max_header:
                raise _refuse(f"this is no safetensors file with a header of at most {self._max_header} bytes")
        try:
            weights = safetensors.torch.load_file(path)
        except Exception as error:  # Strange dtypes and shapes fail in PyTorch, in many ways.
            raise _refuse(f"this is no valid safetensors file: {str(error)!a:.200}") from error
        if problem := layout_mismatch(base, weights):
            raise _refuse(problem[:300])
        changes = {name: self._check_tensor(name, weights[name], tensor) for name, tensor in base.items()}
        self._check_output(weights)
        return Upload(client, weights, samples, changes)

    def _check_tensor(self, name: str, tensor: Tensor, base: Tensor) -> float:
        if tensor.dtype != base.dtype:
            raise _refuse(f"{name!r} is {tensor.dtype}, not {base.dtype}")
        if not tensor.is_floating_point() or not tensor.numel():
            return 0
        if is_variance(name) and (tensor < 0).any():
            raise _refuse(f"{name!r} holds a negative variance")
        moved, limit = change(name, tensor, base), self._bounds.max_change
        # A finite change needs finite values, which spares a pass over them.
        if not math.isfinite(moved) and not tensor.isfinite().all():
            raise _refuse(f"{name!r} holds NaN or infinity")
        if limit and moved > limit * smallest_size(name, base) and moved > limit * size(name, base):
            raise _refuse(f"{name!r} moved by more than {limit:g} times its size")
        return moved

    @torch.no_grad()
    def _check_output(self, weights: Weights) -> None:
        self._network.load_state_dict(weights)
        embeddings = self._network.embed(self._images)
        if not (embeddings.isfinite().all() and self._network.head(embeddings).isfinite().all()):
            raise _refuse("the model's output is not finite")
        if not embeddings.any(dim=1).all():
            raise _refuse("the encoder's output is zero")
