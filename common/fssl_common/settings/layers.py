"""Settings as plain tables: from files, flags and `--set`, laid over one another."""

import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fssl_common.errors import SettingsError
from fssl_common.settings.base import Settings

Tree = dict[str, Any]


def read_toml(path: Path) -> Tree:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SettingsError(f"{path} is not TOML in UTF-8: {error}") from error


def write_toml(path: Path, settings: Settings) -> None:
    values = map_values(lambda value: "none" if value is None else value, settings.model_dump(mode="json"))
    path.write_text(tomli_w.dumps(values), encoding="utf-8")


def map_values(change: Callable[[Any], Any], tree: Any) -> Any:
    """Through tables and lists."""
    if isinstance(tree, dict):
        return {key: map_values(change, value) for key, value in tree.items()}
    return [map_values(change, value) for value in tree] if isinstance(tree, list) else change(tree)


def merge(*layers: Mapping[str, Any]) -> Tree:
    """Later layers win, key by key."""
    merged: Tree = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.get(key)
            if isinstance(value, Mapping) and isinstance(below, str):
                below = {"name": below}
            elif isinstance(value, str) and isinstance(below, Mapping):
                value = {"name": value}
            if key == "defense" and isinstance(value, Mapping) and isinstance(below, Mapping):
                # One defense's settings mean nothing to another.
                below = {} if len({table["name"] for table in (below, value) if "name" in table}) > 1 else below
            both_tables = isinstance(value, Mapping) and isinstance(below, Mapping)
            merged[key] = merge(below or {}, value) if both_tables else value
    return merged


def nest(flat: Mapping[str, Any]) -> Tree:
    """{"a.b": 1} becomes {"a": {"b": 1}}. None, a flag that was not given, is left out."""
    trees = []
    for dotted, value in flat.items():
        if value is not None:
            for key in reversed(dotted.split(".")):
                value = {key: value}
            trees.append(value)
    return merge(*trees)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = flatten(old), flatten(new)
    changed = [key for key in sorted(before | after) if before.get(key) != after.get(key)]
    return [f"{key} was {before.get(key)!r} and is now {after.get(key)!r}" for key in changed]


def parse_assignments(assignments: Iterable[str]) -> Tree:
    """Reads `--set key=value`. A value is TOML, or else plain text."""
    flat = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise SettingsError(f"--set takes KEY=VALUE, not {assignment!r}.")
        try:
            flat[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            flat[key.strip()] = text
    return nest(flat)
