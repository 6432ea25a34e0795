"""How far an upload may move a tensor."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from fssl_common.models.weights import Weights, is_variance
from fssl_server.defenses.round import Upload

# A tensor may start at zero, where its own size is no yardstick. Statistics describe activations near 1.
SMALLEST_MATRIX_SIZE = 0.01
SMALLEST_VECTOR_SIZE = 0.1
SMALLEST_STATISTIC_SIZE = 1.0
HARMLESS_SHARE_OF_SIZE = 0.5


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / math.sqrt(max(1, tensor.numel()))


def smallest_size(name: str, base: Tensor) -> float:
    if "running_" in name:
        return SMALLEST_STATISTIC_SIZE
    return SMALLEST_MATRIX_SIZE if base.ndim > 1 else SMALLEST_VECTOR_SIZE


def size(name: str, base: Tensor) -> float:
    return max(_rms(base.sqrt() if is_variance(name) else base), smallest_size(name, base))


def change(name: str, tensor: Tensor, base: Tensor) -> float:
    """The root mean square of the difference. Variances are compared as standard deviations."""
    return _rms(tensor.sqrt() - base.sqrt() if is_variance(name) else tensor - base)


def rein_in(uploads: Sequence[Upload], base: Weights, max_lead: float) -> list[Upload]:
    """Shrinks changes that dwarf the round's median down to it.

    Admission's fixed bound must let every honest client through, which leaves room to ruin a mean.
    Shrinking, unlike refusing, still lets a site that is far larger than the others contribute.
    """
    shrunk: list[Weights] = [{} for _ in uploads]
    for name, tensor in base.items():
        if not tensor.is_floating_point():
            continue
        changes = [u.changes[name] if u.changes else change(name, u.weights[name], tensor) for u in uploads]
        usual = statistics.median_low(changes)
        limit = max(max_lead * usual, HARMLESS_SHARE_OF_SIZE * size(name, tensor))
        for upload, replacements, moved in zip(uploads, shrunk, changes, strict=True):
            if moved > limit:
                replacements[name] = _towards(name, tensor, upload.weights[name], usual / moved)
    return [
        dataclasses.replace(upload, weights=upload.weights | new, unshrunk={name: upload.weights[name] for name in new})
        for upload, new in zip(uploads, shrunk, strict=True)
    ]


def _towards(name: str, base: Tensor, tensor: Tensor, share: float) -> Tensor:
    return base.sqrt().lerp(tensor.sqrt(), share).square() if is_variance(name) else base.lerp(tensor, share)
