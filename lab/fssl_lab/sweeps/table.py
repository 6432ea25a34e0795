"""What a sweep has found so far, and its table: a column for each value of the last axis."""

from collections import defaultdict
from statistics import fmean, stdev

from pydantic import BaseModel

from fssl_common.runtime.tables import render_table
from fssl_lab.measure.figures import METRIC_NAMES
from fssl_lab.sweeps.grid import LABEL_JOINER
from fssl_lab.sweeps.results import Result

SWEEP_SUFFIX = ".sweep.json"
LEAST_LIFT = 0.2


class Entry(BaseModel):
    labels: tuple[str, ...]
    seed: int
    key: str
    result: Result | None
    failure: str | None = None


class SweepState(BaseModel):
    title: str
    preset: str
    axes: list[str]
    metrics: list[str]
    paper: dict[str, list[float]]
    entries: list[Entry]

    def cells(self) -> dict[tuple[str, ...], list[Result]]:
        cells: dict[tuple[str, ...], list[Result]] = defaultdict(list)
        for entry in self.entries:
            cells[entry.labels] += [entry.result] if entry.result else []
        return cells

    @property
    def legend(self) -> str:
        figures = " / ".join(METRIC_NAMES[metric] for metric in self.metrics)
        return f"{figures}, {self.scale}"

    @property
    def scale(self) -> str:
        return f"in percent, at the {self.preset} preset; mean ± standard deviation over n seeds"

    def table(self, labelled: bool = False) -> tuple[list[str], list[list[str]]]:
        cells = self.cells()
        depth = len(self.axes) - (len(self.axes) > 1)  # A single axis reads best downwards.
        columns = list(dict.fromkeys(labels[depth:] for labels in cells))
        headings = self.axes[:depth]
        for column in columns:
            headings += [f"{self.axes[-1]}: {column[0]}" if column else "result"] + ["paper"] * bool(self.paper)
        rows = []
        for row in dict.fromkeys(labels[:depth] for labels in cells):
            rows.append(list(row))
            for column in columns:
                rows[-1].append(self._cell(cells.get(row + column, []), labelled))
                if self.paper:
                    published = self.paper.get(LABEL_JOINER.join(row + column), [])
                    rows[-1].append(" / ".join(f"{value:.1f}" for value in published) or "-")
        return headings, rows

    def text(self) -> str:
        return f"{render_table(*self.table())}\n\nCells: {self.legend}."

    def _cell(self, results: list[Result], labelled: bool) -> str:
        if not results:
            return "no result"
        figures = [figure(metric, results) for metric in self.metrics]
        notes = [f"n={len(results)}"] * (len(results) > 1)
        notes += dict.fromkeys(filter(None, (result.summary.note for result in results)))
        notes += ["the attack failed even with no defense"] * all(map(_failed_undefended, results))
        if labelled:
            figures = [f"{METRIC_NAMES[metric]} {value}" for metric, value in zip(self.metrics, figures, strict=True)]
        return (", " if labelled else " / ").join(figures) + (f" ({'; '.join(notes)})" if notes else "")


def _failed_undefended(result: Result) -> bool:
    """Then a defense's low figure against the same attacker shows nothing."""
    summary, undefended = result.summary, result.settings["defense"]["name"] == "fedavg"
    if not undefended or summary.tpr is None or summary.asr is None or summary.asr_floor is None:
        return False
    return summary.asr < summary.asr_floor + LEAST_LIFT


def figure(metric: str, results: list[Result]) -> str:
    is_count = metric == "rounds_to_learn"
    found = [getattr(result.summary, metric) for result in results]
    values = [value * (1 if is_count else 100) for value in found if value is not None]
    if not values:
        return "never" if is_count and any(r.summary.asr_new is not None for r in results) else "-"
    spread = f" ± {stdev(values):.1f}" if len(values) > 1 else ""
    # The mean of only those that got there would flatter.
    never = f", never in {len(results) - len(values)}" if is_count and len(values) < len(results) else ""
    return f"{fmean(values):.1f}{spread}{never}"
