"""A plug-in is a class whose fields are its settings. A choice names one, and holds values for those fields."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict

from fssl_common import registry
from fssl_common.errors import SettingsError
from fssl_common.settings.base import Settings, known_keys, suggestion, validate
from fssl_common.settings.layers import Tree, merge
from fssl_common.settings.published import with_published_defaults


class Plugin(Settings):
    """The first line of its docstring is its summary in `fssl list`."""

    revision: ClassVar[int] = 1
    """Raise it when the same settings would give another result."""

    def __setattr__(self, name: str, value: Any) -> None:
        """The settings are frozen. Any other attribute is the plug-in's own."""
        if name in type(self).model_fields or name in self.__private_attributes__:
            super().__setattr__(name, value)
        else:
            object.__setattr__(self, name, value)


AnyPlugin = TypeVar("AnyPlugin", bound=Plugin)


class Choice(Settings):
    model_config = ConfigDict(extra="allow")

    kind: ClassVar[registry.Kind]
    name: str

    @property
    def own(self) -> Tree:
        """What was given for the plug-in's fields."""
        return dict(self.model_extra or {})

    def make(self, base: type[AnyPlugin]) -> AnyPlugin:
        plugin = registry.load(self.kind, self.name)
        if not (isinstance(plugin, type) and issubclass(plugin, base)):
            raise SettingsError(f"{self.name} is no {self.kind}: it must be a subclass of fssl.{self.kind.title()}.")
        if missing := getattr(plugin, "__abstractmethods__", None):
            raise SettingsError(f"The {self.kind} {self.name} lacks the method {min(missing)}.")
        if taken := plugin.model_fields.keys() & type(self).model_fields.keys():
            raise SettingsError(f"{self.name} cannot have a setting {min(taken)!r}: every {self.kind} has that one.")
        prefix = f"{self.kind}."
        if strangers := self.own.keys() - plugin.model_fields.keys():
            key, known = prefix + min(strangers), [*known_keys(plugin, prefix), *known_keys(type(self), prefix)]
            raise SettingsError(
                f"Unknown setting {key!r}: it has no effect on {self.name}.{suggestion(key, known, 0.75)}"
            )
        try:
            return validate(plugin, self.own, prefix)
        except TypeError as error:
            raise SettingsError(
                f"{self.name} must be made from its settings alone, so drop its __init__: {error}"
            ) from error


def over_defaults(defaults: Mapping[str, Any], *layers: Mapping[str, Any]) -> Tree:
    """Like `merge`, for a preset under what the user gave.

    A preset's values for its attack and task are kept only for those that have the same built-in setting, and have
    not given it a default of their own.
    """
    defaults = with_published_defaults(defaults, *layers)
    chosen, fitting = merge(defaults, *layers), dict(defaults)
    kind: registry.Kind
    for kind in ("attack", "task"):
        if isinstance(table := defaults.get(kind), Mapping):
            before, after = (_built_in_keys(kind, tree[kind]) for tree in (defaults, chosen))
            unfit = {key for key, owners in before.items() if key not in after or after[key] > owners}
            fitting[kind] = {key: value for key, value in table.items() if key not in unfit}
    return merge(fitting, *layers)


def _built_in_keys(kind: registry.Kind, table: Any) -> dict[str, set[type]]:
    """Each with the classes that declare it."""
    from_default = {"attack": "badencoder", "task": "simclr"}[kind]
    name = str(table.get("name", from_default) if isinstance(table, Mapping) else table)
    bases = [] if name == "none" else getattr(registry.load(kind, name), "__mro__", [])
    ours = [base for base in bases if registry.is_built_in(base)]
    keys = {key for base in ours for key in getattr(base, "model_fields", ())}
    return {key: {base for base in ours if key in inspect.get_annotations(base)} for key in keys}
