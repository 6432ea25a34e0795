"""A fingerprint of a user's class or function, and of whatever it uses of the user's own. A notebook has no file."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_OURS = ("fssl", "fssl_common", "fssl_server", "fssl_client", "fssl_lab")
_WRAPPED = ("__wrapped__", "__func__", "fget", "func")


def code_fingerprint(thing: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(thing, {}):
        digest.update(piece if isinstance(piece, bytes) else repr(piece).encode())
    return digest.hexdigest()[:16]


def _pieces(thing: Any, seen: dict[int, Any]) -> Iterator[object]:
    if isinstance(thing, int | float | str | bytes | Path | None):
        yield thing
    elif id(thing) not in seen:
        seen[id(thing)] = thing  # Kept, so that no later object gets its id.
        yield getattr(thing, "__name__" if callable(thing) else "", type(thing).__name__)
        for part in _parts(thing):
            yield from _pieces(part, seen)


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_names, *thing.co_consts]
    if isinstance(thing, Mapping):
        return [part for item in thing.items() for part in item]
    if isinstance(thing, list | tuple | set | frozenset):
        return list(thing) if isinstance(thing, list | tuple) else sorted(map(repr, thing))
    if isinstance(thing, ModuleType):
        return _attributes(thing) if _is_users(thing.__name__) else []
    if inspect.isclass(thing):
        private = [[key, field.default] for key, field in getattr(thing, "__private_attributes__", {}).items()]
        return [*private, *(_attributes(base) for base in thing.__mro__ if _is_users(base.__module__))]
    if inspect.isfunction(thing) and _is_users(thing.__globals__.get("__name__", "")):
        used = [thing.__globals__.get(name) for name in _names(thing.__code__)]
        enclosed = inspect.getclosurevars(thing).nonlocals
        return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, enclosed, used]
    if hasattr(thing, "tolist"):  # A tensor or an array.
        return [repr(thing.tolist())]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if _is_users(type(thing).__module__):
        return [type(thing), getattr(thing, "__dict__", None)]
    return [getattr(thing, name) for name in _WRAPPED if hasattr(thing, name)]


def _attributes(owner: Any) -> list[Any]:
    """Without Python's and pydantic's own."""
    items = vars(owner).items()
    return [[key, v] for key, v in items if inspect.isfunction(v) or not key.startswith(("__", "_abc_", "model_"))]


def _names(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def _is_users(module: str) -> bool:
    if (package := module.partition(".")[0]) in sys.stdlib_module_names or package in _OURS:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not {"site-packages", "dist-packages"} & set(Path(file).parts)
