"""The files that an experiment reads. Its identity follows their content, wherever they lie."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from fssl_client.attacks.triggers import BUILT_IN
from fssl_common import registry
from fssl_common.data.sources import open_data
from fssl_common.plan import DATA_SET_NAMES
from fssl_common.settings import Tree, flatten, merge, nest, validate
from fssl_common.wire.chunks import sha256
from fssl_lab.experiment import Experiment

DATA_KEYS = ("data.name", "monitor.data", "inspection.data")
_NAMES = dict.fromkeys(DATA_KEYS, (*DATA_SET_NAMES, "noise")) | {"attack.trigger": BUILT_IN}
_PATH_KEYS = (*_NAMES, "attack.reference", "initial_weights")


def input_paths(experiment: Experiment) -> dict[str, Path]:
    values = flatten(experiment.model_dump(mode="json"))
    return {
        key: Path(values[key]).expanduser() for key in _PATH_KEYS if values[key] not in (None, *_NAMES.get(key, ()))
    }


def with_values(experiment: Experiment, values: Tree) -> Experiment:
    """`values` by dotted key."""
    return validate(Experiment, merge(experiment.model_dump(), nest(values)))


def with_absolute_paths(experiment: Experiment) -> Experiment:
    return with_values(experiment, {key: str(path.absolute()) for key, path in input_paths(experiment).items()})


def data_fingerprint(source: str) -> str:
    return open_data(source).fingerprint()


def fingerprints(experiment: Experiment, of_data: Callable[[str], str] = data_fingerprint) -> dict[str, str]:
    """Of its data and files, and of its parts from other packages, whose code may be edited between runs."""
    marks = {
        key: of_data(str(path)) if key in DATA_KEYS else sha256(path.read_bytes())
        for key, path in input_paths(experiment).items()
    }
    parts: dict[registry.Kind, str] = {
        "defense": experiment.defense.name,
        "attack": experiment.attack.name,
        "encoder": experiment.model.encoder,
    }
    for kind, name in parts.items():
        entry = registry.registered(kind).get(name)
        module = entry and entry.dist and entry.dist.name != "fssl" and find_spec(entry.module)
        if module and module.origin:
            marks[f"{kind} code"] = sha256(Path(module.origin).read_bytes())
    return {key: mark[:16] for key, mark in marks.items()}


def identity(experiment: Experiment, marks: dict[str, str]) -> Tree:
    """What decides each round's result, with a fingerprint in place of each path."""
    return flatten(experiment.defining()) | {key: f"content {mark}" for key, mark in marks.items()}
