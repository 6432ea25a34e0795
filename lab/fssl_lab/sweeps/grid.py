"""A sweep file, and the runs that it stands for."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fssl_common.errors import SettingsError, unknown_name
from fssl_common.settings import Settings, Tree, merge, nest, read_toml, validate
from fssl_lab.experiment import Experiment, read_layers

_SHIPPED = Path(__file__).parent / "paper"
SWEEPS = {path.stem: path for path in sorted(_SHIPPED.glob("[!_]*.toml"))}
MAX_RUNS = 10_000
LABEL_JOINER = " / "

Metric = Literal["accuracy", "asr", "asr_floor", "asr_nontarget", "tpr", "fpr", "own_asr", "own_gap_change"]


class SweepFile(Settings):
    title: str = ""
    preset: str = "cpu"
    """The preset or experiment file that every run starts from."""
    seeds: tuple[int, ...] = Field(default=(0,), min_length=1)
    settings: Tree = Field(default_factory=dict)
    """For every run."""
    axes: dict[str, list[Any]] = Field(default_factory=dict)
    """Each is a list of variants' names, or of values for the setting that it is named after."""
    variants: dict[str, Tree] = Field(default_factory=dict)
    """Named groups of settings. Those under `on.PRESET` apply with that preset only."""
    metrics: tuple[Metric, ...] = Field(default=("accuracy", "asr"), min_length=1)
    """The figures in a cell of the table."""
    paper: dict[str, list[float]] = Field(default_factory=dict)
    """Published figures in percent, in the order of `metrics`, by a cell's labels joined with " / "."""


@dataclass(frozen=True)
class Run:
    labels: tuple[str, ...]
    """One for each axis."""
    experiment: Experiment

    @property
    def name(self) -> str:
        return LABEL_JOINER.join([*self.labels, f"seed {self.experiment.seed}"])


def read_sweep(source: str, overrides: Mapping[str, Any]) -> SweepFile:
    """`include` names a file beside this one to build on."""
    path = SWEEPS.get(source, Path(source))
    if not path.is_file():
        raise SettingsError(f"{unknown_name('sweep', source, SWEEPS)} Nor is it a file.")
    values = read_toml(path)
    included = read_toml(path.parent / str(values.pop("include"))) if "include" in values else {}
    return validate(SweepFile, merge({"title": path.stem}, included, values, overrides))


def label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def expand(sweep: SweepFile, overrides: Tree, only: Sequence[str] = ()) -> list[Run]:
    """Every run is checked here, before the first one starts. `only` narrows the axes that have such labels."""
    known = {label(value) for values in sweep.axes.values() for value in values}
    if strangers := set(only) - known:
        raise unknown_name("label", min(strangers), known)
    axes = {axis: [v for v in values if label(v) in only] or values for axis, values in sweep.axes.items()}
    base = merge(read_layers(sweep.preset), {"launcher": "inline"}, _for_preset(sweep.settings, sweep.preset))
    cells = list(itertools.islice(itertools.product(dict.fromkeys(sweep.seeds), *axes.values()), MAX_RUNS + 1))
    if not 0 < len(cells) <= MAX_RUNS:
        raise SettingsError(f"A sweep has 1 to {MAX_RUNS} runs, and no axis is empty.")
    runs = []
    for seed, *values in cells:
        labels = tuple(map(label, values))
        layers = _layers(sweep, dict(zip(axes, values, strict=True)))
        try:
            runs.append(Run(labels, validate(Experiment, merge(base, {"seed": seed}, *layers, overrides))))
        except SettingsError as error:
            raise SettingsError(f"In the run {LABEL_JOINER.join(labels)!r}: {error}") from error
    return runs


def _layers(sweep: SweepFile, cell: Mapping[str, Any]) -> Iterator[Tree]:
    for axis, value in cell.items():
        if isinstance(value, str) and value in sweep.variants:
            yield _for_preset(sweep.variants[value], sweep.preset)
        else:
            yield nest({axis: value})


def _for_preset(settings: Tree, preset: str) -> Tree:
    return merge({key: value for key, value in settings.items() if key != "on"}, settings.get("on", {}).get(preset, {}))
