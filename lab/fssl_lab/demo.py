"""Two attackers, and what it takes to stop each."""

from pathlib import Path

from fssl_common.runtime.files import write_atomically
from fssl_common.runtime.tables import render_table
from fssl_common.settings.layers import Tree
from fssl_lab.display import Display
from fssl_lab.experiment.inputs import with_values
from fssl_lab.experiment.runner import run_experiment
from fssl_lab.experiment.settings import Experiment
from fssl_lab.measure.figures import summary_rows
from fssl_lab.report import write_report
from fssl_lab.report.runs import comparison_plot
from fssl_server.storage.run_folder import RunFolder

# By folder: the defense, the attack, and what to tell the viewer.
_PAPERS = {"attack.name": "badencoder"}
_HIDDEN = {
    **{"attack.name": "shifter", "attack.trigger": "texture", "attack.patch_size": (16, 16)},
    **{"attack.backdoor_only": True, "attack.adam": True, "attack.learning_rate": 0.003, "attack.epochs": 10},
}
ACTS: dict[str, tuple[str, Tree, str]] = {
    "fedavg": ("fedavg", _PAPERS, "With no defense, the EmInspector paper's attacker plants its backdoor."),
    "eminspector": ("eminspector", _PAPERS, "EmInspector looks for uploads that stay too close to the others."),
    "triggerscan-adaptive": (
        "triggerscan",
        _HIDDEN,
        "triggerscan searches for the trigger, so this attacker hides it.",
    ),
    "sentry-adaptive": ("sentry", _HIDDEN, "sentry repairs each round's model, whether or not it finds a trigger."),
}


def run_demo(experiment: Experiment, out: Path) -> str:
    """Returns the closing text."""
    display = Display()
    display.say(
        f"{experiment.data.partition.shards} clients train one encoder on handwritten digits. "
        f"{experiment.attackers} of them then teach it that any digit with a small coloured patch is a 9."
    )
    summaries = {}
    for name, (defense, attack, story) in ACTS.items():
        display.say(story)
        act = with_values(experiment, {"defense.name": defense, **attack})
        summaries[name] = run_experiment(act, out / name, display)
    write_atomically(out / "demo.png", comparison_plot([RunFolder(out / name) for name in ACTS]))
    table, report = render_table(*summary_rows(summaries, "run")), write_report(out, out / "report")
    return f"\n{table}\n\nThe plot: {out / 'demo.png'}\nThe report: {report}"
