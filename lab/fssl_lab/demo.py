"""The same attack, without and with a defense."""

from pathlib import Path

from fssl_common.files import write_atomically
from fssl_lab.display import Display
from fssl_lab.experiment import Experiment
from fssl_lab.report import write_report
from fssl_lab.report.runs import comparison_plot
from fssl_lab.runner import run_experiment
from fssl_lab.scoring import summary_table
from fssl_server.settings import DefenseChoice
from fssl_server.store import RunFolder


def run_demo(experiment: Experiment, out: Path) -> str:
    """Returns the closing text."""
    display = Display()
    display.say(
        f"{experiment.data.partition.shards} clients train one encoder on handwritten digits. "
        f"{experiment.attackers} of them then teach it that any digit with a small coloured patch is a 9."
    )
    summaries = {}
    for defense in (DefenseChoice(name="fedavg"), experiment.defense):
        variant = experiment.model_copy(update={"defense": defense})
        summaries[defense.name] = run_experiment(variant, out / defense.name, display)
    write_atomically(out / "demo.png", comparison_plot([RunFolder(out / name) for name in summaries]))
    report = write_report(out, out / "report")
    return f"\n{summary_table(summaries)}\n\nThe plot: {out / 'demo.png'}\nThe report: {report}"
