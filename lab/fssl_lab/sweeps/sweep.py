"""Running what a sweep still lacks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from fssl_common import registry
from fssl_common.files import write_atomically
from fssl_common.tables import percent
from fssl_lab.display import Display
from fssl_lab.sweeps.grid import Run, SweepFile
from fssl_lab.sweeps.local import Endings
from fssl_lab.sweeps.results import Results, Work, plan_work
from fssl_lab.sweeps.table import SWEEP_SUFFIX, Entry, SweepState
from fssl_server.defenses.base import make_defense
from fssl_server.store import exclusive


class Sweep:
    def __init__(self, file: SweepFile, runs: Sequence[Run], copies: Mapping[str, str], results: Path) -> None:
        for run in runs:
            make_defense(run.experiment.defense)
            if run.experiment.attackers:
                registry.load("attack", run.experiment.attack.name)
        self._file, self._results = file, Results(results)
        self._runs = [(run, plan_work(run.experiment, copies)) for run in runs]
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

        def save() -> None:
            write_atomically(out / f"{name}{SWEEP_SUFFIX}", self.state().model_dump_json().encode())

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
