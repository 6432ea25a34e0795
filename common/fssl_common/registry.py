"""Defenses, attacks and encoders are entry points, the built-in ones too."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from fssl_common.errors import SettingsError, unknown_name

Kind = Literal["defense", "attack", "encoder"]


@cache
def registered(kind: Kind) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in sorted(entry_points(group=f"fssl.{kind}s"), key=lambda e: e.name)}


def load(kind: Kind, name: str) -> Any:
    entries = registered(kind)
    if name not in entries:
        raise unknown_name(kind, name, entries)
    try:
        return entries[name].load()
    except (ImportError, AttributeError) as error:
        raise SettingsError(f"The {kind} {name!r} ({entries[name].value}) does not load: {error}") from error
