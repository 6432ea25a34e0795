"""Running what a sweep still lacks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from fssl_common.errors import FsslError, SettingsError, unknown_name
from fssl_common.runtime.files import exclusive, write_atomically
from fssl_common.runtime.tables import percent
from fssl_common.settings.layers import Tree
from fssl_common.settings.plan import DATA_SET_NAMES
from fssl_lab.display import Display
from fssl_lab.experiment.inputs import DATA_KEYS, data_fingerprint
from fssl_lab.sweeps.grid import Grid, SweepFile, naming_the_run
from fssl_lab.sweeps.local import Endings
from fssl_lab.sweeps.results import Results, Work, data_read, plan_work
from fssl_lab.sweeps.table import SWEEP_SUFFIX, Entry, SweepState


class Sweep:
    def __init__(
        self,
        file: SweepFile,
        overrides: Tree,
        only: Sequence[str],
        copies: Mapping[str, str],
        results: Path,
        device: str,
    ) -> None:
        """`device` is the kind that `auto` stands for where the runs will be."""
        if strangers := copies.keys() - set(DATA_SET_NAMES):
            raise unknown_name("data set", min(strangers), DATA_SET_NAMES)
        self._file, self._grid, self._results = file, Grid(file, overrides), Results(results)
        self._device = device
        self._runs, of_data = [], cache(data_fingerprint)
        for run in self._grid.runs(only):
            with naming_the_run(run.labels):
                run.experiment.check_parts()
                self._runs.append((run, plan_work(run.experiment, copies, device, of_data)))
        self.failures: dict[str, str] = {}

    def todo(self) -> list[Work]:
        return list({work.key: work for _, work in self._runs if not self._results.get(work)}.values())

    def state(self) -> SweepState:
        file = self._file
        entries = [
            Entry(
                labels=run.labels,
                seed=run.experiment.seed,
                key=work.key,
                result=self._results.get(work),
                failure=self.failures.get(work.key),
            )
            for run, work in self._runs
        ]
        described = file.model_dump(include={"title", "preset", "metrics", "paper"})
        return SweepState(**described, axes=list(file.axes), entries=entries)

    def run(self, name: str, out: Path, execute: Callable[[Sequence[Work], Path], Endings], display: Display) -> None:
        """A failed run does not stop the others, and is tried again by the same command."""
        table = out / f"{name}{SWEEP_SUFFIX}"
        out.mkdir(parents=True, exist_ok=True)
        names, todo = {work.key: run.name for run, work in self._runs}, self.todo()
        with exclusive(out / f".{name}.lock", f"This sweep is already running in {out}."):
            earlier = self._earlier_pieces(table, display)
            self._save(table, earlier)
            display.say(f"Runs: {len(names)}, done already: {len(names) - len(todo)}. Folders: {out / 'runs'}")
            if not todo:
                return
            with (
                display.bar(self._file.title, len(todo)) as advance,
                closing(execute(todo, out / "runs")) as endings,
            ):
                for done, (work, failure) in enumerate(endings, 1):
                    if failure:
                        self.failures[work.key] = outcome = f"FAILED. {failure}"
                    else:
                        summary = self._results.collect(work, out / "runs" / work.key).summary
                        outcome = f"accuracy {percent(summary.accuracy)}, attack success {percent(summary.asr)}"
                    self._save(table, earlier)
                    display.say(f"{names[work.key]}: {outcome}")
                    advance(done)

    def check_none_failed(self) -> None:
        if self.failures:
            first = next(iter(self.failures.values()))
            raise FsslError(
                f"{len(self.failures)} runs failed, and the same command tries them again. The first: {first}"
            )

    def _earlier_pieces(self, table: Path, display: Display) -> list[Entry]:
        """What earlier calls found for other labels and seeds, where it fits into one table with this call's runs."""
        try:
            entries = SweepState.model_validate_json(table.read_bytes()).entries
        except (OSError, ValueError):
            return []
        ours = {(run.labels, run.experiment.seed) for run, _ in self._runs}
        read: dict[str, str | None] = {}
        for _, work in self._runs:
            read |= data_read(work.experiment.model_dump(), work.files)
        others = [entry for entry in entries if entry.result and (entry.labels, entry.seed) not in ours]
        fitting = [entry for entry in others if self._fits(entry, read)]
        if dropped := len(others) - len(fitting):
            display.say(f"{dropped} earlier runs have other settings or data, and leave the table. Their results stay.")
        return fitting

    def _fits(self, entry: Entry, read: Mapping[str, str | None]) -> bool:
        """A data set that this call does not read may have come from any copy."""
        with suppress(SettingsError, OSError):
            cell, result = self._grid.run(entry.labels, entry.seed).experiment, entry.result
            work = plan_work(cell, {}, self._device, lambda _: "")
            files = {key: mark for key, mark in work.files.items() if key not in DATA_KEYS}
            if result and replace(work, files=result.files | files).key == result.key:
                then = data_read(result.settings, result.files)
                return all(read.get(name, mark) == mark for name, mark in then.items())
        return False

    def _save(self, table: Path, earlier: Sequence[Entry]) -> None:
        state = self.state()
        places = [{name: place for place, name in enumerate(axis)} for axis in self._grid.axes]
        state.entries = sorted([*earlier, *state.entries], key=lambda e: (e.seed, *map(dict.get, places, e.labels)))
        write_atomically(table, state.model_dump_json().encode())
