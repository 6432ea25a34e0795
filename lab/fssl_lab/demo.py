"""The same attack, without and with a defense."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fssl_lab.display import Display
from fssl_lab.experiment import Experiment
from fssl_lab.monitor import read_readings
from fssl_lab.runner import run_experiment
from fssl_lab.scoring import summary_table
from fssl_server.settings import DefenseChoice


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
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for axes, (key, title) in zip(
        figure.subplots(1, 2), {"asr": "Attack success", "accuracy": "Accuracy"}.items(), strict=True
    ):
        for name in summaries:
            readings = read_readings(out / name)
            axes.plot(
                [r.round for r in readings], [getattr(r, key) for r in readings], marker="o", label=name
            )
        axes.set(title=title, xlabel="round", ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    figure.savefig(out / "demo.png", dpi=120)
    return f"\n{summary_table(summaries)}\n\nThe plot: {out / 'demo.png'}"
