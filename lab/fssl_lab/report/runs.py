"""The report's sections on one run: an experiment, or a standalone server's folder, which knows no roles."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fssl_common import registry
from fssl_common.runtime.tables import percent
from fssl_common.settings.layers import flatten
from fssl_lab.experiment.description import EXPERIMENT_FILE, read_experiment_file
from fssl_lab.experiment.settings import Campaign
from fssl_lab.measure.figures import METRIC_NAMES, summary_rows
from fssl_lab.measure.last_round import read_last_round
from fssl_lab.measure.monitor import read_readings
from fssl_lab.measure.scoring import role_of
from fssl_lab.measure.summary import read_summary
from fssl_lab.report import plots
from fssl_lab.report.page import Gallery, MapRow, Part, Picture, Section, Table, VerdictMap
from fssl_server.storage.records import Fate, RoundRecord, VerdictRecord
from fssl_server.storage.run_folder import RunFolder

MAX_MAP_CELLS = 40_000
MAX_GALLERY = 60
NAMED_CLIENTS = 5


def run_sections(folder: RunFolder, name: str = "") -> list[Section]:
    """`name` tells this run from others on the same page."""
    header, records = folder.read_header(), folder.records()
    experiment = read_experiment_file(folder.path) if (folder.path / EXPERIMENT_FILE).exists() else {}
    sections = [
        Section("Outcome", _outcome(folder, records, experiment, name)),
        Section("Verdicts", _verdicts(records, experiment, name) + _evidence(folder, records)),
        Section("The backdoor", _backdoor(folder, experiment, name)),
        Section("Setting", [_facts(header, experiment, name)]),
    ]
    return [Section(f"{name}: {s.title.lower()}" if name else s.title, s.parts) for s in sections if s.parts]


def comparison_section(folders: Sequence[RunFolder]) -> Section:
    summaries = {f.path.name: summary for f in folders if (summary := read_summary(f.path))}
    table = Table("comparison", "After the last round.", *summary_rows(summaries, "run"))
    return Section("Side by side", [table, Picture("By round.", comparison_plot(folders))])


def comparison_plot(folders: Sequence[RunFolder]) -> bytes:
    readings = {folder.path.name: read_readings(folder.path) for folder in folders}
    return plots.by_round(
        {
            METRIC_NAMES[key].capitalize(): {
                name: [(r.round, getattr(r, key)) for r in rows] for name, rows in readings.items()
            }
            for key in ("asr", "accuracy")
        }
    )


def _outcome(folder: RunFolder, records: list[RoundRecord], experiment: dict[str, Any], name: str) -> list[Part]:
    parts: list[Part] = [f"{len(records)} rounds are committed."]
    if experiment:
        settings = experiment["settings"]
        attack = (
            f"{len(experiment['attackers'])} x {registry.bare(settings['attack']['name'])}"
            if experiment["attackers"]
            else "no attack"
        )
        goals = experiment.get("goals", [])
        aim = f"there are {len(goals)} triggers" if len(goals) > 1 else f"the target class is {experiment['target']}"
        parts = [f"{registry.bare(settings['defense']['name'])} against {attack}; {aim}. {parts[0]}"]
    if records and (summary := read_summary(folder.path)):
        parts.append(Table(f"{name} summary", "After the last round.", *summary_rows({records[-1].defense: summary})))
    if odd := [record for record in records if record.remark]:
        parts.append(f"{len(odd)} rounds need a look. The last is round {odd[-1].round}: {odd[-1].remark}.")
    readings = {reading.round: reading for reading in read_readings(folder.path)}
    if readings:
        parts.append(Picture("Round 0 is the model before the attack.", comparison_plot([folder])))
    elif accuracies := [(record.round, record.accuracy) for record in records if record.accuracy is not None]:
        curve = [(0, records[-1].first_accuracy), *accuracies]
        caption = f"On the operator's labelled images. The best kept model is that of round {folder.best_round()}."
        parts.append(Picture(caption, plots.by_round({"Accuracy": {"": curve}})))
    if any(record.health or record.claimed_loss is not None for record in records):
        parts.append(Picture("All but the clients' claim are measured on the server's images.", _health_plot(records)))
    rows = [
        (
            r.round,
            *((readings[r.round].accuracy, readings[r.round].asr) if r.round in readings else (r.accuracy, None)),
            sum(v.accepted for v in r.verdicts),
            sum(not v.accepted for v in r.verdicts),
            len(r.refusals),
            len(r.missing),
            r.seconds,
            r.claimed_loss,
            *((r.health.loss, r.health.spread, r.health.rank, r.health.gradient) if r.health else [None] * 4),
            r.remark,
        )
        for r in records
    ]
    headings = [
        "round",
        "accuracy",
        "asr",
        "accepted",
        "rejected",
        "refused",
        "missing",
        "seconds",
        "claimed loss",
        "loss",
        "spread",
        "rank",
        "gradient",
        "remark",
    ]
    return [*parts, Table(f"{name} rounds", "Each round in figures", headings, rows, folded=True)]


def _health_plot(records: list[RoundRecord]) -> bytes:
    panels = {"The clients' claimed loss": {"": [(r.round, r.claimed_loss) for r in records]}}
    for key in ("loss", "spread", "rank"):
        panels[key.capitalize()] = {"": [(r.round, getattr(r.health, key)) for r in records if r.health]}
    return plots.by_round(panels, axis="numbers")


def _roles(experiment: dict[str, Any]) -> Callable[[str, int], str]:
    attack = Campaign(**experiment["settings"]["attack"]) if experiment else Campaign()
    return partial(role_of, attackers=experiment.get("attackers", []), attack=attack)


def _group(verdict: VerdictRecord) -> str:
    return "accepted" if verdict.accepted else "rejected"


def _figures(fate: Fate) -> tuple[float | None, float | None]:
    return (fate.verdict.weight, fate.verdict.score) if fate.verdict else (None, None)


def _verdicts(records: list[RoundRecord], experiment: dict[str, Any], name: str) -> list[Part]:
    attackers = experiment.get("attackers", [])
    fates, role = {record.round: record.fates() for record in records}, _roles(experiment)
    clients = sorted({client for round in fates.values() for client in round}, key=lambda c: (c not in attackers, c))
    if not clients:
        return []
    shown = list(fates)[-max(1, MAX_MAP_CELLS // len(clients)) :]

    def cell(client: str, number: int) -> tuple[str, str]:
        fate = fates[number].get(client)
        return (fate.kind, f"Round {number}: {fate.kind}. {fate.reason}") if fate else ("idle", "")

    caption = "Clients by rounds. Point at a cell for the reason."
    caption += f" The last {len(shown)} rounds are shown; the CSV has all." if len(shown) < len(fates) else ""
    parts: list[Part] = [
        VerdictMap(shown, [MapRow(c, c in attackers, [cell(c, n) for n in shown]) for c in clients], caption)
    ]
    rows = [
        (number, client, role(client, number) if experiment else None, fate.kind, *_figures(fate), fate.reason)
        for number, round in fates.items()
        for client, fate in round.items()
    ]
    scores = [
        plots.Score(number, client, role(client, number) if experiment else _group(v), v.score, v.limit)
        for number, round in fates.items()
        for client, fate in round.items()
        if (v := fate.verdict) and v.score is not None
    ]
    if scores:
        rejections = Counter(v.client for r in records for v in r.verdicts if not v.accepted and v.score is not None)
        highest = {score.client: score.value for score in sorted(scores, key=lambda score: score.value)}
        named = sorted(highest, key=lambda client: (rejections[client], highest[client]), reverse=True)[:NAMED_CLIENTS]
        caption = "Each defense has its own kind of score. Lines follow the clients that were most suspect."
        parts.append(Picture(caption, plots.scores_by_round(scores, named)))
    headings = ["round", "client", "role", "verdict", "weight", "score", "reason"]
    return [*parts, Table(f"{name} verdicts", "Every verdict", headings, rows, folded=True)]


def _evidence(folder: RunFolder, records: list[RoundRecord]) -> list[Part]:
    found = [(f"Round {number}: {path.stem}", path) for number, path in folder.all_evidence() if number <= len(records)]
    pictures = [Picture(caption, path.read_bytes()) for caption, path in found[:MAX_GALLERY]]
    caption = (
        f"The trigger that the defense recovered from each rejected upload, on grey: {len(pictures)} of {len(found)}."
    )
    return [Gallery(caption, pictures)] if pictures else []


def _backdoor(folder: RunFolder, experiment: dict[str, Any], name: str) -> list[Part]:
    parts: list[Part] = []
    readings, last_round = read_readings(folder.path), read_last_round(folder.path)
    if last_round:
        pictures = plots.image_rows({"clean": last_round[1]["samples"], "stamped": last_round[1]["stamped"]})
        parts.append(Picture("Test images without and with the whole trigger.", pictures))
    if readings and readings[0].triggers:
        lines = {goal: [(r.round, r.triggers[goal]) for r in readings] for goal in readings[0].triggers}
        parts.append(Picture("Each trigger, also outside its episode.", plots.by_round({"Attack success": lines})))
        rows = [(r.round, *r.triggers.values()) for r in readings]
        parts.append(Table(f"{name} triggers", "Each trigger in figures", ["round", *lines], rows, folded=True))
    if readings and readings[0].target_likeness:
        gaps = {"Class gap, relative to round 0": {"": [(r.round, r.gap_change(readings[0])) for r in readings]}}
        caption = "How much closer the other classes lie to the target in the global model (the paper's Eq. 13-15)."
        parts.append(Picture(caption, plots.by_round(gaps, axis="changes")))
    if last_round and readings:
        findings, tensors = last_round
        roles = [_roles(experiment)(client, findings.round) for client in findings.uploads]
        caption = f"t-SNE of three test images' embeddings in round {findings.round}, a point a model (its Fig. 4)."
        parts.append(Picture(caption, plots.embedding_maps(tensors["embeddings"], ["global model", *roles])))
        uploads = [
            (client, role, percent(s.accuracy), percent(s.asr), percent(s.gap_change(readings[0])))
            for (client, s), role in zip(findings.uploads.items(), roles, strict=True)
        ]
        headings = ["client", "role", "accuracy", "attack success", "class gap"]
        parts.append(
            Table(f"{name} uploads", f"Each upload of round {findings.round} on its own", headings, uploads, True)
        )
    return parts


def _facts(header: dict[str, Any], experiment: dict[str, Any], name: str) -> Table:
    run = experiment or header
    facts = {key: header.get(key) for key in ("created", "hardware")}
    rows = [*flatten(facts).items(), *sorted((flatten(run["settings"] or {}) | run["resolved"]).items())]
    rows += [
        (f"changed after round {change['after_round']}", "; ".join(change["changed"])) for change in header["changes"]
    ]
    return Table(f"{name} settings", "Versions, hardware and settings", ["key", "value"], rows, folded=True)
