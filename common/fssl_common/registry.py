"""Finding a defense, attack, task or encoder by name.

A name is an entry point, as the built-in ones are, or `FILE.py:Name`, or that of an object added from Python.
The last two are then known in this process by their bare name, which is all that a plan or a model file holds.
"""

import hashlib
import re
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args

from fssl_common.errors import SettingsError, unknown_name
from fssl_common.runtime.code_fingerprint import code_fingerprint

Kind = Literal["defense", "attack", "task", "encoder"]
TIMM = "timm:"


@dataclass(frozen=True)
class Own:
    """A plug-in that is not installed."""

    plugin: Any
    code: str
    """A fingerprint, which changes when the plug-in is edited."""


own: dict[str, Own] = {}


@cache
def registered(kind: Kind) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in sorted(entry_points(group=f"fssl.{kind}s"), key=lambda e: e.name)}


def file_of(name: str) -> Path | None:
    """Of `FILE.py:Name`."""
    return Path(match[1]).expanduser() if (match := re.fullmatch(r"(.+\.py):\w+", name)) else None


def bare(name: str) -> str:
    return name.rpartition(":")[2] if file_of(name) else name


def load(kind: Kind, name: str) -> Any:
    if file_of(name):
        name = add_file(name)
    if name in own:
        return own[name].plugin
    if kind == "encoder" and name.startswith(TIMM):
        from fssl_common.models.encoders.timm_models import timm_encoder

        return timm_encoder(name.removeprefix(TIMM))
    entries = registered(kind)
    if name not in entries:
        elsewhere = f" One from a file is given as FILE.py:{name if name.isidentifier() else 'Name'}."
        raise SettingsError(f"{unknown_name(kind, name, entries)}{elsewhere}")
    try:
        return entries[name].load()
    except (ImportError, AttributeError) as error:
        raise SettingsError(f"The {kind} {name!r} ({entries[name].value}) does not load: {error}") from error


def add(kind: Kind, plugin: Any, code: str | None = None) -> str:
    """Makes a class or a function known in this process, and returns its name."""
    name = getattr(plugin, "__name__", "")
    for entry in registered(kind).values():
        if (entry.module, entry.attr) == (plugin.__module__, name):
            return entry.name
    if not name.isidentifier():
        raise SettingsError(f"The {kind} {plugin!r:.80} has no name. Give a class, or a function made with `def`.")
    return _keep(name, Own(plugin, code or code_fingerprint(plugin)))


def add_file(name: str) -> str:
    """Runs the file of `FILE.py:Name`, and returns the bare name."""
    if (path := file_of(name)) is None:
        raise SettingsError(f"A plug-in from a file is given as FILE.py:Name, which {name!r} is not.")
    if not path.is_file():
        raise SettingsError(f"There is no file {path}, from which {bare(name)} should come.")
    module = _run(path.resolve(), path.read_bytes())
    if not hasattr(module, bare(name)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise unknown_name(f"name in {path}", bare(name), defined)
    return _keep(bare(name), _own_in(module, bare(name)))


def code_of(kind: Kind, name: str) -> str | None:
    """A fingerprint of a plug-in that is not fssl's. Those of fssl have revision numbers."""
    load(kind, name)
    if bare(name) in own:
        return own[bare(name)].code
    entry = registered(kind).get(name)
    module = entry and entry.dist and entry.dist.name != "fssl" and find_spec(entry.module)
    return _digest(Path(module.origin).read_bytes()) if module and module.origin else None


def is_built_in(plugin: Any) -> bool:
    return plugin.__module__.partition(".")[0] in ("fssl_common", "fssl_server", "fssl_client")


def _keep(name: str, plugin: Own) -> str:
    if any(name in registered(kind) for kind in get_args(Kind)):
        raise SettingsError(f"An installed plug-in is already called {name!r}. Give yours another name.")
    own[name] = plugin
    return name


@cache
def _run(path: Path, source: bytes) -> ModuleType:
    module = ModuleType(f"plugin_{_digest(source)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:  # As a script does, it may import the files beside it.
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" in line {lines[-1]}" if lines else ""
        untyped = re.search(r"non-annotated attribute was detected: `(\w+) = (.*?)`", str(error))
        cause = f"a setting needs a type, as in `{untyped[1]}: float = {untyped[2]}`" if untyped else None
        raise SettingsError(f"{path} fails{where}: {cause or f'{type(error).__name__}: {error}'}") from error
    return module


@cache
def _own_in(module: ModuleType, name: str) -> Own:
    """Once for each version of the file, since running a plug-in may change what it keeps."""
    plugin = getattr(module, name)
    return Own(plugin, _digest(f"{module.__name__} {code_fingerprint(plugin)}".encode()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
