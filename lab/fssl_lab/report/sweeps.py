"""The report's section on one sweep."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from fssl_common.errors import RunFolderError
from fssl_common.settings.layers import flatten
from fssl_lab.experiment.description import SUMMARY_FILE
from fssl_lab.measure.figures import METRIC_NAMES
from fssl_lab.report import plots
from fssl_lab.report.page import Link, Part, Picture, Section, Table, write_page
from fssl_lab.report.runs import run_sections
from fssl_lab.sweeps.grid import LABEL_JOINER
from fssl_lab.sweeps.results import Result
from fssl_lab.sweeps.table import SWEEP_SUFFIX, SweepState
from fssl_server.storage.run_folder import RunFolder


def sweep_section(path: Path, out: Path) -> Section:
    """It also writes a page for each run whose folder is there, under `out`."""
    try:
        state = SweepState.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise RunFolderError(f"{path} is damaged. Running the sweep again writes it anew.") from error
    name = path.name.removesuffix(SWEEP_SUFFIX)
    parts: list[Part] = [Table(name, f"Figures are {state.scale}.", *state.table(labelled=True))]
    parts += [f"{LABEL_JOINER.join(e.labels)}, seed {e.seed}: {e.failure}" for e in state.entries if e.failure]
    parts += _curves(state)
    rows = [
        (
            _run_page(path.parent / "runs" / e.key, f"{LABEL_JOINER.join(e.labels)}, seed {e.seed}", out),
            *e.labels,
            e.seed,
            *(e.result and getattr(e.result.summary, metric) for metric in METRIC_NAMES),
        )
        for e in state.entries
    ]
    links = [row[:1] for row in rows if isinstance(row[0], Link)]
    parts += [Table(f"{name} pages", "Each run's verdicts, trigger and embeddings.", ["run"], links)] if links else []
    headings = ["run", *state.axes, "seed", *METRIC_NAMES]
    parts.append(Table(f"{name} runs", "Every run in figures", headings, rows, folded=True))
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for result in (entry.result for entry in state.entries if entry.result):
        for key, value in flatten(
            {"hardware": result.hardware, "fingerprint": result.files, **result.settings, **result.resolved}
        ).items():
            values[key][str(value)] = None
    facts = [(key, "; ".join(seen)) for key, seen in values.items()]
    parts.append(Table(f"{name} settings", "Versions, hardware and settings", ["key", "values"], facts, folded=True))
    return Section(state.title, parts)


def _run_page(run: Path, label: str, out: Path) -> Link | str:
    folder, page = RunFolder(run), out / "runs" / run.name / "report.html"
    if not re.fullmatch("[0-9a-f]+", run.name) or not (run / SUMMARY_FILE).exists():
        return label
    # A sweep is reported on again and again while it runs, and a page takes seconds.
    if not page.exists() or page.stat().st_mtime < (run / SUMMARY_FILE).stat().st_mtime:
        write_page(label, run_sections(folder), page.parent)
    return Link(label, page.relative_to(out).as_posix())


def _curves(state: SweepState) -> list[Part]:
    """A picture for each column of the table, with a line for each row."""
    by_column: dict[str, dict[str, list[Result]]] = defaultdict(dict)
    for labels, results in state.cells().items():
        if results:
            column, row = (labels[-1], labels[:-1]) if len(labels) > 1 else ("All runs", labels)
            by_column[column][LABEL_JOINER.join(row)] = results
    pictures: list[Part] = []
    for column, lines in by_column.items():
        panels = {
            METRIC_NAMES[key].capitalize(): {
                row: _mean_curve([result.curves[key] for result in results]) for row, results in lines.items()
            }
            for key in ("asr", "asr_new", "accuracy")
            if all(key in result.curves for results in lines.values() for result in results)
        }
        pictures.append(Picture(f"{column}: by round, as the mean over seeds.", plots.by_round(panels)))
    return pictures


def _mean_curve(curves: list[list[float | None]]) -> list[tuple[int, float]]:
    """Without the rounds that the monitor skipped."""
    return [(number, mean) for number, mean in enumerate(np.array(curves, float).mean(0)) if not np.isnan(mean)]
