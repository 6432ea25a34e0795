"""Finished runs' figures, a small JSON file each. They hold no image or weight, and can be committed."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from fssl_common.errors import RunFolderError
from fssl_common.runtime.files import write_atomically
from fssl_common.settings.definition import Definition
from fssl_common.settings.layers import Tree, flatten
from fssl_lab.experiment.description import read_experiment_file
from fssl_lab.experiment.inputs import (
    DATA_KEYS,
    data_fingerprint,
    definition_of,
    fingerprints,
    with_absolute_paths,
    with_values,
)
from fssl_lab.experiment.settings import Experiment
from fssl_lab.measure.figures import Summary
from fssl_lab.measure.monitor import Reading, read_readings
from fssl_lab.measure.summary import read_summary


class Result(BaseModel):
    key: str = ""
    """Of the run's definition. A result without one counts for no run."""
    settings: dict[str, Any]
    """With data sets by name, also where a local copy stood in."""
    resolved: dict[str, Any] = Field(default_factory=dict)
    """The rest of its definition: the plug-ins' defaults and revisions, and the kind of device."""
    files: dict[str, str]
    """Fingerprints of the local data and other files that the run read."""
    summary: Summary
    hardware: dict[str, Any]
    curves: dict[str, list[float | None]]
    """By round, from 0."""

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in self.model_dump().items())
        write_atomically(folder / f"{self.key}.json", ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def data_read(settings: Tree, files: Mapping[str, str]) -> dict[str, str | None]:
    """The fingerprint of what each data set's name or path stood for. A download has none."""
    names = flatten(settings)
    return {names[key]: files.get(key) for key in DATA_KEYS if names.get(key)}


@dataclass(frozen=True)
class Work:
    """One distinct experiment. Several cells, and several sweeps, may share it."""

    experiment: Experiment
    runnable: Experiment
    """With local copies in place of data sets' names."""
    files: dict[str, str]
    device: str
    """Its kind."""

    @cached_property
    def definition(self) -> Definition:
        return definition_of(self.experiment, self.files, self.device)

    @cached_property
    def key(self) -> str:
        return self.definition.key(self.experiment.rounds)[:12]


def plan_work(
    experiment: Experiment, copies: Mapping[str, str], device: str, of_data: Callable[[str], str] = data_fingerprint
) -> Work:
    """`device` is the kind that `auto` stands for where the run will be."""
    names = flatten(experiment.model_dump())
    name = device if experiment.device == "auto" else experiment.device
    runnable = with_values(experiment, {key: copies.get(names[key]) for key in DATA_KEYS} | {"device": name})
    return Work(experiment, with_absolute_paths(runnable), fingerprints(runnable, of_data), name.partition(":")[0])


def read_result(path: Path) -> Result:
    try:
        return Result.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise RunFolderError(f"{path} is not a run's result. Keep other JSON files out of {path.parent}.") from error


def _curves(readings: list[Reading]) -> dict[str, list[float | None]]:
    by_round = {reading.round: reading for reading in readings}
    rounds = [by_round.get(number) for number in range(max(by_round) + 1)]
    curves = {key: [getattr(reading, key, None) for reading in rounds] for key in ("accuracy", "asr", "asr_new")}
    return {key: curve for key, curve in curves.items() if any(value is not None for value in curve)}


class Results:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.by_key = {result.key: result for result in map(read_result, sorted(folder.glob("[!.]*.json")))}

    def get(self, work: Work) -> Result | None:
        return self.by_key.get(work.key)

    def collect(self, work: Work, run_dir: Path) -> Result:
        summary, definition = read_summary(run_dir), work.definition
        assert summary is not None
        self.by_key[work.key] = result = Result(
            key=work.key,
            settings=work.experiment.model_dump(mode="json"),
            resolved={key: value for key, value in definition.resolved.items() if key not in definition.stated},
            files=work.files,
            summary=summary,
            hardware=read_experiment_file(run_dir)["hardware"],
            curves=_curves(read_readings(run_dir)),
        )
        result.save(self._folder)
        return result
