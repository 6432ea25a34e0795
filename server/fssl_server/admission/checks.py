"""Checks on one upload's content, before any defense sees it."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fssl_common.models.network import Network
from fssl_common.models.updates import restored
from fssl_common.models.weights import Weights, is_variance, layout_mismatch, serialize
from fssl_common.runtime import devices
from fssl_server.admission.bounds import change, size, smallest_size
from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.defenses.round import Inspector, Upload
from fssl_server.settings import Bounds

HEADER_ALLOWANCE = 1 << 16
TRIAL_IMAGES = 2


def _header_bytes(content: bytes) -> int:
    return int.from_bytes(content[:8], "little")


def _refuse(reason: str) -> Refusal:
    return Refusal(Cause.MALFORMED, reason)


def _check_samples(samples: int) -> None:
    if not samples > 0:
        raise _refuse(f"the sample count must be positive, not {samples}")


class Admission:
    """Not for two threads at once: it has one scratch network."""

    def __init__(self, inspector: Inspector, bounds: Bounds, example: bytes = b"", halved: bool = False) -> None:
        """`example` is an upload of the right size. `halved` says that uploads hold changes in bfloat16."""
        self._network, self._images, self._bounds, self._halved = inspector.network, inspector.images, bounds, halved
        # Room for another writer's spacing and metadata. safetensors itself would parse 100 MB.
        self._max_header = 2 * _header_bytes(example) + HEADER_ALLOWANCE
        self._min_size = len(example) - _header_bytes(example)

    def check_claims(self, size: int, samples: int) -> None:
        """What can be refused before the first byte of weights."""
        _check_samples(samples)
        if not self._min_size <= size <= self._min_size + self._max_header:
            limits = f"{self._min_size} to {self._min_size + self._max_header}"
            raise _refuse(f"an upload of this model has {limits} bytes, not {size}")

    def read(self, client: str, samples: int, path: Path, base: Weights) -> Upload:
        """The upload, if it passes. `path` then holds whole weights. Any error but a Refusal is the server's own."""
        with path.open("rb") as file:
            if _header_bytes(file.read(8)) > self._max_header:
                raise _refuse(f"this is no safetensors file with a header of at most {self._max_header} bytes")
        try:
            weights = safetensors.torch.load_file(path)
        except Exception as error:  # Strange dtypes and shapes fail in PyTorch, in many ways.
            if isinstance(error, OSError) or devices.is_shortage(error):
                raise
            raise _refuse(f"this is no valid safetensors file: {str(error)!a:.200}") from error
        upload = self.check(client, samples, restored(weights, base) if self._halved else weights, base)
        if self._halved:
            path.unlink()  # Its vectors stay mapped.
            path.write_bytes(serialize(upload.weights))
        return upload

    def check(self, client: str, samples: int, weights: Mapping[str, Tensor], base: Weights) -> Upload:
        """What it holds of the tensors that do not travel is passed over."""
        _check_samples(samples)
        shared = self._network.part(base, "shared")
        sent = {name: tensor for name, tensor in weights.items() if name in shared or name not in base}
        if problem := layout_mismatch(shared, sent):
            raise _refuse(problem[:300])
        try:
            return Upload(client, sent, samples, changes=self._changes(sent, base))
        except Refusal:
            raise
        except Exception as error:
            if devices.is_shortage(error):
                raise
            self._changes(shared, base)  # If the global model fails too, the upload is not to blame.
            raise _refuse(f"the model cannot run with these weights: {error!a:.200}") from error

    def _changes(self, sent: Weights, base: Weights) -> dict[str, float]:
        changes = {name: self._check_tensor(name, sent[name], base[name]) for name in base if name in sent}
        if problem := output_problem(self._network, self._network.whole(base, sent), self._images):
            raise _refuse(problem)
        return changes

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
def output_problem(network: Network, weights: Weights, images: Tensor) -> str | None:
    if not len(images):
        return None
    network.load_state_dict(weights)
    embeddings = network.embed(images[:TRIAL_IMAGES])
    outputs = [embeddings]
    # A task may call its head in a way of its own, as with a projector and a predictor.
    with contextlib.suppress(NotImplementedError, TypeError):
        outputs.append(network.head(embeddings))
    if not all(output.isfinite().all() for output in outputs if isinstance(output, Tensor)):
        return "the model's output is not finite"
    return None if embeddings.any(dim=1).all() else "the encoder's output is zero"
