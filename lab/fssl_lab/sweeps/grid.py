"""A sweep file, and the runs that it stands for."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from fssl_common.errors import SettingsError, unknown_name
from fssl_common.settings.base import Settings, validate
from fssl_common.settings.layers import Tree, flatten, merge, nest, read_toml
from fssl_common.settings.plugins import over_defaults
from fssl_lab.experiment.settings import PRESETS, Experiment, preset_of, read_layers
from fssl_lab.measure.figures import METRIC_NAMES

_SHIPPED = Path(__file__).parent / "paper"
SWEEPS = {path.stem: path for path in sorted(_SHIPPED.glob("[!_]*.toml"))}
MAX_RUNS = 10_000
LABEL_JOINER = " / "


def _known_metric(name: str) -> str:
    if name not in METRIC_NAMES:
        raise unknown_name("metric", name, METRIC_NAMES)
    return name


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
    metrics: tuple[Annotated[str, AfterValidator(_known_metric)], ...] = Field(
        default=("accuracy", "asr"), min_length=1
    )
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
    path = SWEEPS.get(source, Path(source))
    if not path.is_file():
        raise SettingsError(f"{unknown_name('sweep', source, SWEEPS)} Nor is it a file.")
    values = merge({"title": path.stem}, _with_includes(path), overrides)
    if isinstance(axes := values.get("axes"), dict):
        values["axes"] = flatten(axes)  # TOML reads an unquoted attack.scale as a table.
    return validate(SweepFile, values)


def _with_includes(path: Path, includers: tuple[Path, ...] = ()) -> Tree:
    """`include` names a file beside this one to build on."""
    if path.resolve() in includers:
        raise SettingsError(f"{path} includes itself.")
    values = read_toml(path)
    if "include" not in values:
        return values
    included = _with_includes(path.parent / str(values.pop("include")), (*includers, path.resolve()))
    return merge(included, values)


def label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


class Grid:
    """The settings of each cell: the preset's, the file's, each axis's in turn, and then `overrides`."""

    def __init__(self, sweep: SweepFile, overrides: Tree) -> None:
        if not 0 < math.prod(map(len, (sweep.seeds, *sweep.axes.values()))) <= MAX_RUNS:
            raise SettingsError(f"A sweep has 1 to {MAX_RUNS} runs, and no axis is empty.")
        (self._defaults, start), preset = read_layers(sweep.preset), preset_of(sweep.preset)
        shared = _for_preset(sweep.settings, preset)
        self._sweep, self._overrides, self._base = sweep, overrides, merge(start, {"launcher": "inline"}, shared)
        self.axes = [
            {label(value): _layer(sweep, axis, value, preset) for value in values}
            for axis, values in sweep.axes.items()
        ]
        _check_names("cell in [paper]", sweep.paper, map(LABEL_JOINER.join, itertools.product(*self.axes)))
        if any("seed" in layer for layer in itertools.chain([shared, overrides], *map(dict.values, self.axes))):
            raise SettingsError("A sweep's seeds come from `seeds` in its file, or from --seed.")

    def runs(self, only: Sequence[str] = ()) -> list[Run]:
        """`only` narrows the axes that have such labels."""
        _check_names("label", only, itertools.chain(*self.axes))
        chosen = [{name: layer for name, layer in axis.items() if name in only} or axis for axis in self.axes]
        _check_no_clash(self._overrides, chosen)
        return [
            self.run(cell, seed) for seed in dict.fromkeys(self._sweep.seeds) for cell in itertools.product(*chosen)
        ]

    def run(self, labels: tuple[str, ...], seed: int) -> Run:
        with naming_the_run(labels):
            if len(labels) != len(self.axes) or not all(map(dict.__contains__, self.axes, labels)):
                raise SettingsError("The sweep has no such cell.")
            layers = [axis[name] for axis, name in zip(self.axes, labels, strict=True)]
            settings = over_defaults(self._defaults, self._base, *layers, self._overrides, {"seed": seed})
            for axis, name, layer in zip(self._sweep.axes, labels, layers, strict=True):
                if name not in self._sweep.variants and merge(settings, layer) != settings:
                    raise SettingsError(f"{axis} would not be {name}, as --set or a later axis changes it.")
            return Run(labels, validate(Experiment, settings))


@contextmanager
def naming_the_run(labels: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"In the run {LABEL_JOINER.join(labels)!r}: {error}") from error


def _check_names(kind: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = set(known)
    if strangers := set(given) - names:
        raise unknown_name(kind, min(strangers), names)


def _check_no_clash(overrides: Tree, axes: Sequence[Mapping[str, Tree]]) -> None:
    """Or cells with different labels would show one and the same run."""

    def keys(tree: Tree) -> set[str]:
        return {key.removesuffix(".name") for key in flatten(tree)}

    varied = {key for axis in axes if len(axis) > 1 for layer in axis.values() for key in keys(layer)}
    if clashes := varied & keys(overrides):
        raise SettingsError(f"The sweep varies {min(clashes)}, so --set cannot fix it. To run a part, use --only.")


def _layer(sweep: SweepFile, axis: str, value: Any, preset: str) -> Tree:
    if isinstance(value, str) and value in sweep.variants:
        return _for_preset(sweep.variants[value], preset)
    if sweep.variants and axis.split(".")[0] not in Experiment.model_fields:
        raise unknown_name(f"variant on the axis {axis}", label(value), sweep.variants)
    return nest({axis: value})


def _for_preset(settings: Tree, preset: str) -> Tree:
    special = settings.get("on", {})
    if not isinstance(special, dict) or not all(isinstance(values, dict) for values in special.values()):
        raise SettingsError("`on` holds settings by preset, such as on.paper.rounds = 100.")
    _check_names("preset under `on`", special, PRESETS)
    return merge({key: value for key, value in settings.items() if key != "on"}, special.get(preset, {}))
