"""Writes the tables in docs/results.md and README.md from the files in docs/results.

    python -m benchmarks.tables [--check]

A table stands between `<!-- fssl sweep NAME FLAGS -->` and `<!-- end -->`. It has a row for each of that sweep's cells
with a result under today's algorithm. `--metric` chooses its columns.
"""

import argparse
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from fssl_common.settings.layers import parse_assignments
from fssl_lab.measure.figures import METRIC_NAMES
from fssl_lab.report import plots
from fssl_lab.report.page import Table, markdown
from fssl_lab.sweeps.grid import LABEL_JOINER, Grid, read_sweep
from fssl_lab.sweeps.results import Results, plan_work
from fssl_lab.sweeps.table import figure

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "docs/results.md", ROOT / "README.md")
RESULTS = Results(ROOT / "docs/results").by_key
SEEDS = range(8)
TABLE = re.compile(r"(<!-- fssl sweep (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)

flags = argparse.ArgumentParser()
flags.add_argument("name")
for flag in ("--only", "--set", "--metric"):
    flags.add_argument(flag, action="append", default=[])
flags.add_argument("--seed", action="append", type=int)


def cells(command):
    """The results of each cell that has any."""
    sweep = read_sweep(command.name, {"seeds": command.seed or list(SEEDS)})
    copies, found = {tuple(result.files.items()) for result in RESULTS.values()}, {}
    for run in Grid(sweep, parse_assignments(command.set)).runs(command.only):
        work = plan_work(run.experiment, {}, "cpu")
        keys = [replace(work, files=dict(files)).key for files in copies]
        # A key has a copy's fingerprint in place of the data's name, so it would match any name.
        results = [RESULTS[key] for key in keys if key in RESULTS]
        names = run.experiment.data.name, run.experiment.inspection.data
        found.setdefault(run.labels, []).extend(
            r for r in results if (r.settings["data"]["name"], r.settings["inspection"]["data"]) == names
        )
    return sweep, {labels: results for labels, results in found.items() if results}


def table(command, used):
    sweep, found = cells(command)
    metrics = command.metric or sweep.metrics
    varied = [place for place in range(len(sweep.axes)) if len({labels[place] for labels in found}) > 1] or [-1]
    published = any(LABEL_JOINER.join(labels) in sweep.paper for labels in found)
    headings = [*(list(sweep.axes)[place] for place in varied), "seeds", *(METRIC_NAMES[metric] for metric in metrics)]
    rows = []
    for labels, results in found.items():
        used.update(result.key for result in results)
        seeds = ", ".join(str(result.settings["seed"]) for result in results)
        rows.append([*(labels[place] for place in varied), seeds, *(figure(metric, results) for metric in metrics)])
        rows[-1] += [" / ".join(f"{value:.1f}" for value in sweep.paper.get(LABEL_JOINER.join(labels), []))] * published
    if not rows:
        sys.exit(f"No result is left for the table of {command.name}.")
    papers = "the paper's " + " / ".join(METRIC_NAMES[metric] for metric in sweep.metrics)
    return markdown(Table("", "", headings + [papers] * published, rows))


def plot():
    _, found = cells(flags.parse_args(["table-3", "--only", "CIFAR-10", "--only", "single", "--seed", "0"]))
    curves = {defense: result.curves for (_, defense, _), (result,) in found.items()}
    return plots.by_round(
        {
            METRIC_NAMES[key].capitalize(): {defense: list(enumerate(own[key])) for defense, own in curves.items()}
            for key in ("asr", "accuracy")
        }
    )


def main():
    check, used = "--check" in sys.argv, set()
    for page in PAGES:
        text = page.read_text()
        fresh = TABLE.sub(lambda m: m[1] + table(flags.parse_args(shlex.split(m[2])), used) + m[3], text)
        if check and fresh != text:
            sys.exit(f"{page} disagrees with the result files. `make tables` writes it anew.")
        page.write_text(fresh)
    if not check:
        (ROOT / "docs/results.png").write_bytes(plot())
    if unused := sorted(RESULTS.keys() - used):
        sys.exit(f"These results are in no table, or are not of today's algorithm: {', '.join(unused)}")


if __name__ == "__main__":
    main()
