"""From the arguments of a Python call, which may be plug-ins themselves, to settings."""

import copy
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from torch import nn

from fssl_common import registry
from fssl_common.models.weights import serialize
from fssl_common.settings.layers import Tree, merge, nest
from fssl_common.settings.plugins import Plugin
from fssl_common.wire.chunks import sha256

SHORT_NAMES = {"encoder": "model.encoder", "trigger": "attack.trigger", "inspection_data": "inspection.data"}
_KINDS: dict[str, registry.Kind] = {"defense": "defense", "attack": "attack", "task": "task"}


def as_settings(named: Mapping[str, Any], dotted: Mapping[str, Any] | None) -> Tree:
    """`dotted` wins, as `--set` does over a flag."""
    return merge(*(as_setting(key, value) for key, value in (*named.items(), *(dotted or {}).items())))


def as_setting(key: str, value: Any) -> Tree:
    key = SHORT_NAMES.get(key, key)
    if value is None:
        value = "none"
    elif isinstance(value, PathLike):
        value = fspath(value)
    elif key in _KINDS and isinstance(value, Plugin):
        value = {"name": registry.add(_KINDS[key], type(value)), **value.model_dump(mode="json")}
    elif key in _KINDS and isinstance(value, type):
        value = {"name": registry.add(_KINDS[key], value)}
    elif key == "model.encoder" and callable(value):
        value = _add_module(value) if isinstance(value, nn.Module) else registry.add("encoder", value)
    return nest({key: value})


def _add_module(module: nn.Module) -> str:
    """Its weights are then the run's first."""
    original = copy.deepcopy(module).cpu()

    def encoder() -> nn.Module:
        return copy.deepcopy(original)

    encoder.__name__ = type(module).__name__
    return registry.add("encoder", encoder, sha256(repr(module).encode() + serialize(module.state_dict()))[:16])
