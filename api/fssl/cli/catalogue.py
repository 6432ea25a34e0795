"""What `fssl list` shows. All of it is read from the code, so it cannot fall behind."""

import inspect
import json
import textwrap
from collections.abc import Callable, Iterator

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from fssl_client.attacks.settings import AttackSettings
from fssl_client.settings import ClientSettings
from fssl_common import registry
from fssl_common.errors import FsslError
from fssl_common.settings.base import Settings
from fssl_common.settings.layers import flatten, read_toml
from fssl_common.settings.plugins import Plugin
from fssl_lab.experiment.settings import PRESETS, Experiment
from fssl_lab.sweeps.grid import SWEEPS, read_sweep
from fssl_server.defenses.base import Defense
from fssl_server.settings import ServerSettings


def _wrapped(text: str, indent: int) -> str:
    return textwrap.fill(text, 110, initial_indent=" " * indent, subsequent_indent=" " * indent)


def _settings(model: type[BaseModel], prefix: str = "", besides: type[BaseModel] = Settings) -> Iterator[str]:
    for key, field in model.model_fields.items():
        if key in besides.model_fields:
            if field.default != besides.model_fields[key].default:
                yield f"    {prefix}{key} = {json.dumps(to_jsonable_python(field.default))}"
            continue
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _settings(field.annotation, f"{prefix}{key}.")
        elif field.default_factory or field.is_required():
            yield f"    {prefix}{key}\n{_wrapped(field.description or '', 8)}"
        else:
            default = "none" if field.default is None else json.dumps(to_jsonable_python(field.default))
            yield f"    {prefix}{key} = {default}\n{_wrapped(field.description or '', 8)}"


def _entries(kind: registry.Kind) -> str:
    lines, names = [], {}
    for name in registry.registered(kind):
        try:
            names[registry.load(kind, name)] = name
        except FsslError as error:
            lines.append(f"{name}: {error}")
    for entry, name in names.items():
        lines.append(f"{name}: {(inspect.getdoc(entry) or '').partition(chr(10))[0]}")
        if isinstance(entry, type) and issubclass(entry, Plugin):
            parent = next(base for base in entry.__mro__[1:] if issubclass(base, Plugin))
            lines += [f"    with the settings of {names[parent]}"] if parent in names and parent.model_fields else []
            lines += _settings(entry, f"{kind}.", parent if parent in names or parent is Defense else Settings)
    return "\n".join(lines)


def _with_shared(kind: registry.Kind, shared: type[BaseModel]) -> str:
    return "\n".join([_entries(kind), f"\nEvery {kind} also has:", *_settings(shared, f"{kind}.")])


def _presets() -> str:
    lines = []
    for name, path in PRESETS.items():
        values = ", ".join(f"{key}={json.dumps(value)}" for key, value in flatten(read_toml(path)).items())
        lines += [f"{name}: {path.read_text().splitlines()[0].lstrip('# ')}", _wrapped(values, 4)]
    return "\n".join(lines)


def _sweeps() -> str:
    return "\n".join(f"{name}: {read_sweep(name, {}).title}" for name in SWEEPS)


def _all_settings() -> str:
    models: dict[str, type[BaseModel]] = {
        "fssl-server": ServerSettings,
        "fssl-client": ClientSettings,
        "fssl run": Experiment,
    }
    parts = ["\n".join([command, *_settings(model)]) for command, model in models.items()]
    return "\n\n".join([*parts, *(f"{topic}\n{TOPICS[topic]()}" for topic in ("tasks", "defenses", "attacks"))])


TOPICS: dict[str, Callable[[], str]] = {
    "defenses": lambda: _with_shared("defense", Defense),
    "attacks": lambda: _with_shared("attack", AttackSettings),
    "tasks": lambda: _entries("task"),
    "encoders": lambda: _entries("encoder"),
    "presets": _presets,
    "sweeps": _sweeps,
    "settings": _all_settings,
}
