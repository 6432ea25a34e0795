"""The files that an experiment reads. Its definition follows their content, wherever they lie."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fssl_client.triggers.named import is_file_name
from fssl_common import registry
from fssl_common.data.sources import open_data
from fssl_common.models.checkpoints import weights_file
from fssl_common.settings.base import validate
from fssl_common.settings.definition import PLUGIN_KEYS, Definition, define, plugin_names
from fssl_common.settings.hub import is_hub_name
from fssl_common.settings.layers import Tree, flatten, merge, nest
from fssl_common.settings.plan import DATA_SET_NAMES
from fssl_common.wire.chunks import sha256
from fssl_lab.experiment.settings import Experiment

DATA_KEYS = ("data.name", "monitor.data", "inspection.data")
_EPISODES = "attack.episodes"


def _flat(settings: Tree) -> Tree:
    """By dotted key, each episode's too."""
    values = flatten(settings)
    episodes = {str(number): episode for number, episode in enumerate(values.pop(_EPISODES))}
    return values | flatten(episodes, f"{_EPISODES}.")


def _is_path(key: str, value: Any) -> bool:
    if not value:  # An empty name, as from an unset shell variable, must not become the current folder.
        return False
    if key in DATA_KEYS:
        return value not in (*DATA_SET_NAMES, "noise")
    if re.fullmatch(r"attack\.(episodes\.\d+\.)?\w+", key):
        return key.endswith((".reference", ".common_images")) or (key.endswith(".trigger") and is_file_name(value))
    return key == "initial_weights" and not is_hub_name(Path(value))


def input_paths(experiment: Experiment) -> dict[str, Path]:
    values = _flat(experiment.model_dump(mode="json"))
    return {key: Path(value).expanduser() for key, value in values.items() if _is_path(key, value)}


def with_values(experiment: Experiment, values: Tree) -> Experiment:
    """`values` by dotted key."""
    return validate(Experiment, merge(experiment.model_dump(), nest(values)))


def with_absolute_paths(experiment: Experiment) -> Experiment:
    paths = nest({key: str(path.absolute()) for key, path in input_paths(experiment).items()})
    moved = paths.get("attack", {}).pop("episodes", {})
    for kind, name in plugin_names(experiment).items():
        if file := registry.file_of(name):
            paths = merge(paths, nest({PLUGIN_KEYS[kind]: f"{file.absolute()}:{registry.bare(name)}"}))
    episodes = [dict(episode) | moved.get(str(number), {}) for number, episode in enumerate(experiment.attack.episodes)]
    return with_values(experiment, flatten(paths) | {_EPISODES: episodes})


def data_fingerprint(source: str) -> str:
    return open_data(source).fingerprint()


def fingerprints(experiment: Experiment, of_data: Callable[[str], str] = data_fingerprint) -> dict[str, str]:
    """Of its data and files, by dotted key."""
    return {
        key: (
            of_data(str(path))
            if key in DATA_KEYS
            else sha256((weights_file(path) if path.is_dir() else path).read_bytes())
        )[:16]
        for key, path in input_paths(experiment).items()
    }


def contents(experiment: Experiment, marks: Mapping[str, str]) -> Tree:
    """For its definition: a fingerprint in place of each path."""
    episodes = {
        key: value for key, value in _flat(experiment.model_dump(mode="json")).items() if key.startswith(_EPISODES)
    }
    return (
        {_EPISODES: len(experiment.attack.episodes)}
        | episodes
        | {key: f"content {mark}" for key, mark in marks.items()}
    )


def definition_of(experiment: Experiment, marks: Mapping[str, str], device: str) -> Definition:
    return define(experiment, contents(experiment, marks), device)
