"""Settings as plain tables: from files, flags and `--set`, laid over one another."""

import re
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
        text = path.read_text(encoding="utf-8-sig")
        # In double quotes, C:\new is no error: it holds a line break.
        if windows_path := re.search(r'''^[^#\n']*?"([A-Za-z]:\\[^\\"][^"\n]*|\\\\[^\\"]+\\[^"\n]*)"''', text, re.M):
            raise SettingsError(
                f"{path} has a Windows path in double quotes, where a backslash starts an escape. "
                f"Write it in single quotes: '{windows_path[1]}'"
            )
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        hint = " A Windows path goes in single quotes." if re.search("escape|hex|Unicode scalar", str(error)) else ""
        raise SettingsError(f"{path} is not TOML in UTF-8: {error}.{hint}") from error


def write_toml(path: Path, settings: Settings) -> None:
    changed = settings.model_dump(mode="json", exclude_defaults=True)
    cleared = map_values(lambda value: "none" if value is None else value, changed)
    values = merge(settings.model_dump(mode="json", exclude_none=True), cleared)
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
