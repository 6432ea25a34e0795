"""Running what a sweep still lacks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from fssl_common.errors import unknown_name
from fssl_common.files import write_atomically
from fssl_common.plan import DATA_SET_NAMES
from fssl_common.settings import Tree
from fssl_common.tables import percent
from fssl_common.wire.chunks import sha256
from fssl_lab.display import Display
from fssl_lab.experiment import read_layers
from fssl_lab.inputs import data_fingerprint
from fssl_lab.sweeps.grid import SweepFile, expand, label
from fssl_lab.sweeps.local import Endings
from fssl_lab.sweeps.results import Results, Work, plan_work
from fssl_lab.sweeps.table import SWEEP_SUFFIX, Entry, SweepState
from fssl_server.store import exclusive


class Sweep:
    def __init__(
        self, file: SweepFile, overrides: Tree, only: Sequence[str], copies: Mapping[str, str], results: Path
    ) -> None:
        if strangers := copies.keys() - set(DATA_SET_NAMES):
            raise unknown_name("data set", min(strangers), DATA_SET_NAMES)
        runs = expand(file, overrides, only)
        for run in runs:
            run.experiment.check_parts()
        self._file, self._results, of_data = file, Results(results), cache(data_fingerprint)
        self._runs = [(run, plan_work(run.experiment, copies, of_data)) for run in runs]
        self._recipe = sha256(repr([file.model_dump(exclude={"seeds"}), read_layers(file.preset), overrides]).encode())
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
        return SweepState(**described, recipe=self._recipe, axes=list(file.axes), entries=entries)

    def run(self, name: str, out: Path, execute: Callable[[Sequence[Work], Path], Endings], display: Display) -> None:
        """A failed run does not stop the others, and is tried again by the same command."""

        def save() -> None:
            self._save(out / f"{name}{SWEEP_SUFFIX}")

        out.mkdir(parents=True, exist_ok=True)
        names, todo = {work.key: run.name for run, work in self._runs}, self.todo()
        with exclusive(out / f".{name}.lock", f"This sweep is already running in {out}."):
            save()
            display.say(f"{len(names)} runs, of which {len(names) - len(todo)} are done. Folders: {out / 'runs'}")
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
                        outcome = f"accuracy {percent(summary['accuracy'])}, attack success {percent(summary['asr'])}"
                    save()
                    display.say(f"{names[work.key]}: {outcome}")
                    advance(done)

    def _save(self, path: Path) -> None:
        """Keeps what earlier calls found for other labels and seeds, so that a table can be run in pieces."""
        state, earlier = self.state(), []
        with suppress(OSError, ValueError):
            saved = SweepState.model_validate_json(path.read_bytes())
            earlier = [entry for entry in saved.entries if entry.result and saved.recipe == state.recipe]
        places = [{label(value): place for place, value in enumerate(axis)} for axis in self._file.axes.values()]
        by_place = {(e.seed, *map(dict.get, places, e.labels)): e for e in (*earlier, *state.entries)}
        state.entries = [by_place[place] for place in sorted(by_place)]
        write_atomically(path, state.model_dump_json().encode())
