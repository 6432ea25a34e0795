"""The base of every settings model, and errors that name the key at fault."""

import difflib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from fssl_common.errors import SettingsError

_LITERAL = "taken as it is written"
ClassName = Annotated[str | None, _LITERAL]
"""A class may be called "none", so only the data can tell whether that word clears this setting."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    incidental: ClassVar[Collection[str]] = ()
    """The keys that change no round's result, and so are no part of a run's definition."""

    @model_validator(mode="before")
    @classmethod
    def _read_shorthands(cls, values: Any) -> Any:
        """`defense = "krum"` stands for `defense.name`, and "none" for null, which TOML lacks."""
        if isinstance(values, str) and "name" in cls.model_fields:
            return {"name": values}
        if not isinstance(values, dict):
            return values
        fields = {key: field for key, field in cls.model_fields.items() if _LITERAL not in field.metadata}
        optional = {key for key, field in fields.items() if NoneType in get_args(field.annotation)}
        return {key: None if value == "none" and key in optional else value for key, value in values.items()}


UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
"""No shell expands a `~` in a settings file, or after `--set key=`."""


def _checked_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise ValueError(f"A device is auto, cpu, cuda or cuda:N, not {name!r:.40}.")
    return name


DeviceName = Annotated[str, AfterValidator(_checked_device)]


AnySettings = TypeVar("AnySettings", bound=Settings)


def known_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for key, field in model.model_fields.items():
        yield prefix + key
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from known_keys(field.annotation, f"{prefix}{key}.")


def validate(model: type[AnySettings], values: Any, prefix: str = "") -> AnySettings:
    """Builds `model`, or raises a SettingsError that names each bad key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = prefix + ".".join(map(str, problem["loc"]))
            if problem["type"] == "extra_forbidden":
                problems.append(f"Unknown setting {key!r}.{suggestion(key, list(known_keys(model, prefix)))}")
            elif problem["type"] == "value_error":
                problems.append((f"{key}: " if key else "") + problem["msg"].removeprefix("Value error, "))
            else:
                problems.append(f"{key}: {problem['msg']} (got {problem['input']!r:.80}).")
        raise SettingsError("\n".join(problems)) from error


def suggestion(key: str, known: list[str], likeness: float = 0) -> str:
    elsewhere = [candidate for candidate in known if candidate.split(".")[-1] == key.split(".")[-1]]
    nearest = difflib.get_close_matches(key, elsewhere or known, n=1, cutoff=0 if elsewhere else likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
