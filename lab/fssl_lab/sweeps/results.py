"""Finished runs' figures, a small JSON file each. They hold no image or weight, and can be committed."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fssl_common.errors import RunFolderError, SettingsError
from fssl_common.runtime.files import write_atomically
from fssl_common.settings.base import validate
from fssl_common.settings.layers import Tree, flatten
from fssl_common.wire.chunks import sha256
from fssl_lab.experiment.description import EXPERIMENT_FILE, SUMMARY_FILE
from fssl_lab.experiment.inputs import (
    DATA_KEYS,
    data_fingerprint,
    fingerprints,
    identity,
    with_absolute_paths,
    with_values,
)
from fssl_lab.experiment.settings import Experiment
from fssl_lab.measure.monitor import Reading, read_readings
from fssl_server.storage.run_folder import RunFolder


class Result(BaseModel):
    settings: dict[str, Any]
    """With data sets by name, also where a local copy stood in."""
    files: dict[str, str]
    """Fingerprints of the local data and other files that the run read."""
    summary: dict[str, Any]
    hardware: dict[str, Any]
    curves: dict[str, list[float | None]]
    """By round, from 0."""

    def key(self) -> str:
        """Never stored: a later release knows more settings, and derives another."""
        return key_of(validate(Experiment, self.settings), self.files)


def data_read(settings: Tree, files: Mapping[str, str]) -> dict[str, str | None]:
    """The fingerprint of what each data set's name or path stood for. A download has none."""
    names = flatten(settings)
    return {names[key]: files.get(key) for key in DATA_KEYS if names.get(key)}


def key_of(experiment: Experiment, files: dict[str, str]) -> str:
    return sha256(json.dumps([identity(experiment, files), experiment.rounds], sort_keys=True).encode())[:12]


@dataclass(frozen=True)
class Work:
    """One distinct experiment. Several cells, and several sweeps, may share it."""

    experiment: Experiment
    runnable: Experiment
    """With local copies in place of data sets' names."""
    files: dict[str, str]

    @cached_property
    def key(self) -> str:
        return key_of(self.experiment, self.files)


def plan_work(
    experiment: Experiment, copies: Mapping[str, str], of_data: Callable[[str], str] = data_fingerprint
) -> Work:
    names = flatten(experiment.model_dump())
    runnable = with_values(experiment, {key: copies.get(names[key]) for key in DATA_KEYS})
    return Work(experiment, with_absolute_paths(runnable), fingerprints(runnable, of_data))


def read_result(path: Path) -> Result:
    try:
        return Result.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise RunFolderError(f"{path} is not a run's result. Keep other JSON files out of {path.parent}.") from error


def _curves(readings: list[Reading]) -> dict[str, list[float | None]]:
    curves = {key: [getattr(reading, key) for reading in readings] for key in ("accuracy", "asr", "asr_new")}
    return {key: curve for key, curve in curves.items() if any(value is not None for value in curve)}


class Results:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_key: dict[str, Result] = {}
        for path in sorted(folder.glob("[!.]*.json")):
            result = read_result(path)
            try:
                self._by_key[result.key()] = result
            except SettingsError as error:
                raise RunFolderError(f"{path} was edited, or written by a later release. {error}") from error

    def get(self, work: Work) -> Result | None:
        return self._by_key.get(work.key)

    def collect(self, work: Work, run_dir: Path) -> Result:
        folder, readings = RunFolder(run_dir), read_readings(run_dir)
        result = Result(
            settings=work.experiment.model_dump(mode="json"),
            files=work.files,
            summary=folder.read_json(run_dir / SUMMARY_FILE),
            hardware=folder.read_json(run_dir / EXPERIMENT_FILE)["hardware"],
            curves=_curves(readings),
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in result.model_dump().items())
        write_atomically(self._folder / f"{work.key}.json", ("{\n" + ",\n".join(lines) + "\n}\n").encode())
        self._by_key[work.key] = result
        return result
