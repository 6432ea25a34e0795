"""Weights as safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from fssl_common.errors import DataError

Weights = dict[str, Tensor]

# One key only: several are written in random order, and equal models would differ as files.
METADATA_KEY = "fssl"


def serialize(weights: Mapping[str, Tensor], description: Mapping[str, Any] | None = None) -> bytes:
    tensors, storages = {}, set()
    for name, tensor in weights.items():
        plain = tensor.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory, as tied ones do.
        tensors[name] = plain.clone() if plain.untyped_storage().data_ptr() in storages else plain
        storages.add(plain.untyped_storage().data_ptr())
    metadata = {METADATA_KEY: json.dumps(description, sort_keys=True)} if description else None
    return safetensors.torch.save(tensors, metadata)


def read_weights(path: Path) -> Weights:
    """Maps the file: a tensor costs memory only while it is read."""
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise DataError(f"{path} cannot be read as safetensors: {error}") from error


def read_description(path: Path) -> dict[str, Any]:
    """What fssl wrote about the model in the file's metadata."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return dict(json.loads((file.metadata() or {})[METADATA_KEY]))
    except (safetensors.SafetensorError, OSError) as error:
        raise DataError(f"{path} cannot be read as safetensors: {error}") from error
    except (KeyError, ValueError, TypeError) as error:
        raise DataError(f"{path} was not written by fssl: it does not name its architecture.") from error


def under(prefix: str, weights: Mapping[str, Tensor]) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def prefixed(prefix: str, weights: Mapping[str, Tensor]) -> Weights:
    return {prefix + name: tensor for name, tensor in weights.items()}


def is_variance(name: str) -> bool:
    return name.endswith("running_var")


def is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var"))


def unusable_value(name: str, tensor: Tensor) -> str | None:
    if not tensor.isfinite().all():
        return f"{name!r} holds NaN or infinity"
    return f"{name!r} holds a negative variance" if is_variance(name) and (tensor < 0).any() else None


def layout_mismatch(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> str | None:
    """The first kind of difference in names or shapes, in words."""
    return next(iter(layout_mismatches(expected, found)), None)


def layout_mismatches(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> list[str]:
    problems = []
    if missing := [name for name in expected if name not in found]:
        problems.append(f"{len(missing)} tensors are missing, such as {missing[0]!r}")
    if extra := sorted(name for name in found if name not in expected):
        problems.append(f"{len(extra)} tensors are unknown, such as {extra[0]!a:.80}")
    if other := [name for name, tensor in expected.items() if name in found and found[name].shape != tensor.shape]:
        first = f"{other[0]!r} has shape {list(found[other[0]].shape)}, not {list(expected[other[0]].shape)}"
        problems.append(first + (f", and {len(other) - 1} more differ in shape" if other[1:] else ""))
    return problems
