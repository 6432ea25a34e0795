"""Weights as other people's programs have saved them."""

import argparse
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fssl_common.errors import DataError
from fssl_common.models.lora import DOWN, is_adapter, merged
from fssl_common.models.weights import Weights, layout_mismatches, read_weights, under
from fssl_common.settings.hub import TORCH_SUFFIXES, is_hub_name

_CLASSIFIER = re.compile(r"(fc|classifier|head|head_dist)\.|mask_token$")
_FOLLOWER = re.compile(r"encoder_k|momentum|target|ema|teacher")


def weights_file(path: Path) -> Path:
    """Downloads a hub's model, once, and finds the file in a model's folder."""
    if not is_hub_name(path):
        return path / "model.safetensors" if path.is_dir() else path
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name = path.as_posix()
    try:
        # The cached copy first: a run must resume with the weights that it began with, and without a network.
        cached = try_to_load_from_cache(name, "model.safetensors")
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # The hub's errors follow those of whichever HTTP library it uses.
        raise DataError(
            f"{name} is no file, and huggingface.co gives no model.safetensors for it: {error!s:.300}"
        ) from error


def read_checkpoint(path: Path) -> Weights:
    """Tables within tables are flattened, so their keys become prefixes."""
    file = weights_file(path)
    if file.suffix not in TORCH_SUFFIXES:
        return read_weights(file)
    if not file.is_file():
        raise DataError(f"{path} is no file.")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # Many training scripts save their arguments.
            return dict(_tensors(torch.load(file, map_location="cpu", weights_only=True), ""))
    except Exception as error:  # On damaged bytes, an unpickler may raise anything.
        raise DataError(
            f"{path} is damaged, or holds objects beside its tensors, which only running its code could load. "
            "Where you trust it, save its state dict alone."
        ) from error


def _tensors(content: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        yield from _tensors(value, f"{prefix}{key}.")


def fitted(encoder: nn.Module, weights: Weights) -> tuple[Weights, list[str]]:
    """The encoder's state dict from among these tensors, and all that keeps it from fitting."""
    expected = encoder.state_dict()
    prefix, *rivals = _prefixes(expected, weights)
    found = {name: t for name, t in under(prefix, weights).items() if name in expected or not _CLASSIFIER.match(name)}
    adapters = {name: tensor for name, tensor in expected.items() if is_adapter(name)}
    if layout_mismatches(adapters, {name: tensor for name, tensor in found.items() if is_adapter(name)}):
        found = merged(found) | {name: t * name.endswith(DOWN) for name, t in adapters.items()}
    # Older published weights lack BatchNorm's counters, which change no output.
    found = {name: t for name, t in expected.items() if name.endswith("num_batches_tracked")} | found
    if "pos_embed" in found and "pos_embed" in expected:
        found["pos_embed"] = _resized_positions(encoder, found["pos_embed"], expected["pos_embed"])
    problems = [f"it holds several such encoders, under {prefix!r} and {rivals[0]!r}"] if rivals else []
    return found, layout_mismatches(expected, found) or problems


def _prefixes(expected: Weights, weights: Weights) -> list[str]:
    """Those under which most of the encoder's tensors lie. A slowly following copy comes second to its leader."""
    counts = Counter[str]({"": 0})
    for name in weights:
        starts = (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        counts.update(name[:start] for start in starts if name[start:] in expected)
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    return [prefix for prefix in best if not _FOLLOWER.search(prefix)] or best


def _resized_positions(encoder: Any, found: Tensor, expected: Tensor) -> Tensor:
    """A ViT has an embedding for each patch's place, so another image size needs them interpolated."""
    grid = getattr(getattr(encoder, "patch_embed", None), "grid_size", None)
    if grid is None or found.shape == expected.shape or found.shape[::2] != expected.shape[::2]:
        return found
    extra = expected.shape[1] - math.prod(grid)
    if math.isqrt(max(0, found.shape[1] - extra)) ** 2 != found.shape[1] - extra:
        return found
    from timm.layers.pos_embed import resample_abs_pos_embed

    resized: Tensor = resample_abs_pos_embed(found, list(grid), num_prefix_tokens=extra)
    return resized
