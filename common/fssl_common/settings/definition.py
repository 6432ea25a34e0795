"""What defines a run. Resuming, the pre-training cache, sweeps and reports all ask this."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fssl_common import registry
from fssl_common.settings.base import Settings
from fssl_common.settings.layers import Tree, flatten
from fssl_common.settings.plugins import Choice, Plugin

# Of what every run shares: the training loop, admission and the way from a rule's outcome to the next model.
ENGINE_REVISION = 1


@dataclass(frozen=True)
class Definition:
    """Both parts are by dotted key."""

    stated: Tree
    """What the user chose: the settings, with a fingerprint in place of each file."""
    resolved: Tree
    """That, with each plug-in's defaults, its revision or the fingerprint of its code, and the kind of device."""

    def key(self, *more: object) -> str:
        """What is off is left out, so that a later release can add a setting without renaming every run."""
        on = {key: value for key, value in self.resolved.items() if value is not None and value is not False}
        return hashlib.sha256(json.dumps([on, *more], sort_keys=True).encode()).hexdigest()

    def within(self, tables: Collection[str]) -> "Definition":
        """The part that is these keys, or lies under them."""
        prefixes = tuple(f"{table}." for table in tables)
        parts = (self.stated, self.resolved)
        return Definition(*({key: v for key, v in part.items() if f"{key}.".startswith(prefixes)} for part in parts))

    def changes_since(self, old: "Definition") -> tuple[list[str], list[str]]:
        """In words: those that the user made, and those that came with another release, plug-in or machine."""
        chosen, unchosen = [], []
        for key in sorted(old.resolved | self.resolved):
            before, now = old.resolved.get(key), self.resolved.get(key)
            if before != now and old.stated.get(key) != self.stated.get(key):
                chosen.append(f"{key} was {before!r} and is now {now!r}")
            elif before != now and None not in (before, now):
                unchosen.append(f"{key} was {before!r} and is now {now!r}")
        return chosen, unchosen


def define(settings: Settings, contents: Mapping[str, Any], device: str) -> Definition:
    """`contents` are fingerprints of the run's inputs, by the dotted key that each replaces or adds."""
    found: Tree = {"device": device, "revision.engine": ENGINE_REVISION}
    for kind, name, plugin in _plugins(settings):
        if isinstance(plugin, Plugin):
            found |= flatten(plugin.model_dump(mode="json"), f"{kind}.")
        found[f"revision.{kind}"] = getattr(plugin, "revision", 1)
        if code := registry.code_of(kind, name):
            found[f"code.{kind}"] = code
    return recorded(settings, contents, found)


def recorded(settings: Settings, contents: Mapping[str, Any], resolved: Mapping[str, Any]) -> Definition:
    """A saved run's. It loads no plug-in."""
    stated = flatten(settings.model_dump(mode="json", exclude=set(settings.incidental)))
    stated |= {key: registry.bare(stated[key]) for key in PLUGIN_KEYS.values() if key in stated} | dict(contents)
    return Definition(stated, stated | dict(resolved))


PLUGIN_KEYS: dict[registry.Kind, str] = {
    "defense": "defense.name",
    "attack": "attack.name",
    "task": "task.name",
    "encoder": "model.encoder",
}


def plugin_names(settings: Settings) -> dict[registry.Kind, str]:
    """As they were given."""
    values = flatten(settings.model_dump())
    return {kind: values[key] for kind, key in PLUGIN_KEYS.items() if values.get(key, "none") != "none"}


def _plugins(settings: Settings) -> Iterator[tuple[registry.Kind, str, Any]]:
    for kind, name in plugin_names(settings).items():
        choice = getattr(settings, kind, None)
        yield kind, name, choice.make(Plugin) if isinstance(choice, Choice) else registry.load(kind, name)
