"""Experiments and sweeps on this machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fssl.arguments import SHORT_NAMES, as_setting, as_settings
from fssl_common.errors import SettingsError
from fssl_common.runtime import devices
from fssl_common.settings.base import validate
from fssl_common.settings.layers import Tree, flatten
from fssl_common.settings.plugins import Plugin
from fssl_lab.display import Display
from fssl_lab.experiment.runner import run_experiment
from fssl_lab.experiment.settings import load_experiment
from fssl_lab.measure.figures import Summary
from fssl_lab.sweeps.grid import SweepFile
from fssl_lab.sweeps.local import run_locally
from fssl_lab.sweeps.sweep import Sweep


def run(
    source: str | Path, out: str | Path, *, settings: Mapping[str, Any] | None = None, quiet: bool = False, **named: Any
) -> Summary:
    """Runs one experiment: clean pre-training, then an attack against a defense. The same call resumes it.

    Args:
        source: A preset (`quick`, `demo`, `cpu`, `paper`, `dynamic`), or an experiment's TOML file.
        out: The run folder.
        settings: Any setting by its dotted key, such as `{"attack.attackers": 3}`.
        quiet: Show no progress.
        **named: Top-level settings, such as `data`, `rounds`, `seed` and `launcher`, and `trigger`. Each of `defense`,
            `attack`, `task` and `encoder` may be a name, `FILE.py:Name`, or the plug-in itself.

    Raises:
        FsslError: The settings or the data are wrong, `out` holds another experiment, or a round failed.

    Example:
        >>> import fssl
        >>> summary = fssl.run("quick", out="runs/krum", defense="krum", settings={"defense.f": 1})
        >>> summary.rounds, summary.accuracy > 0.5
        (2, True)
    """
    experiment, threads = load_experiment(str(source), as_settings(named, settings)), torch.get_num_threads()
    try:
        return run_experiment(experiment, Path(out).expanduser(), Display(quiet))
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class SweepResult:
    """What `sweep` found. Printing it shows the table."""

    cells: dict[tuple[str, ...], list[Summary]]
    """A summary for each seed, by the cell's labels: one for each axis."""
    table: str

    def __str__(self) -> str:
        return self.table


def sweep(
    source: str | Path,
    out: str | Path,
    axes: Mapping[str, Sequence[Any]],
    *,
    seeds: Sequence[int] = (0,),
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> SweepResult:
    """Runs an experiment for each cell of a grid, a process to a core. The same call skips those that are done.

    Args:
        source: The preset or experiment file that every run starts from.
        out: The folder for the runs. `fssl report` turns it into a page.
        axes: For each setting, the values to try, as `run` takes them. The last axis makes the table's columns.
        seeds: Each cell runs once with each.
        settings: For every run, by dotted key.
        quiet: Show no progress.

    Raises:
        FsslError: A cell's settings are wrong, or some runs failed. The others' results are kept.

    Example:
        >>> import fssl
        >>> result = fssl.sweep("quick", "runs/grid", {"defense": ["fedavg", "krum"]})
        >>> [summary.fpr for summary in result.cells["fedavg",]]
        [0.0]
    """
    variants: dict[str, Tree] = {}
    labels: dict[str, list[Any]] = {}
    for axis, values in axes.items():
        if isinstance(values, str | Plugin):
            raise SettingsError(f"Give the axis {axis} a list of values.")
        key = SHORT_NAMES.get(axis, axis)
        for value in values:
            if callable(value) or isinstance(value, Plugin):
                variants[name := _label(value)] = as_setting(key, value)
                value = name
            labels.setdefault(key, []).append(flatten(as_setting("value", value)).get("value", value))
        if len(set(map(str, labels.setdefault(key, [])))) < len(values):
            raise SettingsError(
                f"Two values on the axis {axis} have the same name, so the table could not tell them apart."
            )
    grid = {"preset": str(source), "seeds": seeds, "settings": as_settings({}, settings), "variants": variants}
    file, folder = validate(SweepFile, {"title": "sweep", "axes": labels, **grid}), Path(out).expanduser()
    planned = Sweep(file, {}, (), {}, folder / "results", devices.usable_devices("auto")[0].type)
    planned.run("sweep", folder, partial(run_locally, jobs=None), Display(quiet))
    planned.check_none_failed()
    state = planned.state()
    return SweepResult(
        {cell: [result.summary for result in found] for cell, found in state.cells().items()}, state.text()
    )


def _label(plugin: Any) -> str:
    given = plugin.model_dump(mode="json", exclude_unset=True) if isinstance(plugin, Plugin) else {}
    name = getattr(plugin, "__name__", type(plugin).__name__)
    return f"{name}({', '.join(f'{key}={value}' for key, value in given.items())})" if given else name
