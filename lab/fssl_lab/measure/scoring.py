"""Judging a model and a defense, with the knowledge that the server never has."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from torch import Tensor

from fssl_client.settings import AttackSettings
from fssl_client.triggers.patterns import Trigger
from fssl_common.data.images import Examples
from fssl_common.models.evaluation import share
from fssl_common.runtime.tables import percent, render_table
from fssl_server.storage.records import RoundRecord


class Scores(BaseModel):
    accuracy: float | None
    asr: float | None = None
    """The share of all stamped test images that are classed as the target."""
    asr_nontarget: float | None = None
    """The same without the target class's own images."""


def score_classifier(
    classify: Callable[[Tensor], Tensor], test: Examples, trigger: Trigger | None, target: int | None
) -> Scores:
    accuracy = share(classify(test.images) == test.labels)
    if trigger is None or target is None:
        return Scores(accuracy=accuracy)
    asr, asr_nontarget = attack_success(classify, test, trigger, target)
    return Scores(accuracy=accuracy, asr=asr, asr_nontarget=asr_nontarget)


def attack_success(
    classify: Callable[[Tensor], Tensor], test: Examples, trigger: Trigger, target: int
) -> tuple[float, float | None]:
    """On all test images, and on those of other classes than the target."""
    fooled = classify(trigger.stamp(test.images)) == target
    return share(fooled) or 0.0, share(fooled[test.labels != target])


def score_defense(records: Sequence[RoundRecord], attackers: Sequence[str], attack: AttackSettings) -> dict[str, Any]:
    """An attacker's upload outside the attack's rounds is an honest one. Refusals are counted apart."""
    counts = {role: {"judged": 0, "rejected": 0, "refused": 0, "shrunk": 0} for role in ("malicious", "honest")}
    for record in records:
        active = attackers if attack.is_active(record.round) else ()
        verdicts = {verdict.client: verdict for verdict in record.verdicts}
        for client in set(record.selected) - set(record.missing):
            count = counts["malicious" if client in active else "honest"]
            if verdict := verdicts.get(client):
                count["judged"] += 1
                count["rejected"] += not verdict.accepted
                count["shrunk"] += verdict.shrunk_tensors > 0
            else:
                count["refused"] += 1
    tpr, fpr = (count["rejected"] / count["judged"] if count["judged"] else None for count in counts.values())
    return {"tpr": tpr, "fpr": fpr, "uploads": counts}


def admission_note(uploads: Mapping[str, Mapping[str, int]]) -> str:
    """What admission did, which is no defense's doing, but changes the result."""
    deeds = [f"{deed} {n[deed]} {role}" for deed in ("refused", "shrunk") for role, n in uploads.items() if n[deed]]
    return f"admission {', '.join(deeds)}".replace("shrunk", "shrank") if deeds else ""


def summary_rows(
    summaries: Mapping[str, Mapping[str, Any]], heading: str = "defense"
) -> tuple[list[str], list[list[str]]]:
    columns = {
        "accuracy_untrained": "untrained accuracy",
        "accuracy": "accuracy",
        "asr": "attack success",
        "asr_floor": "floor",
        "tpr": "malicious rejected",
        "fpr": "honest rejected",
    }
    rows = [[name, *(percent(summary[key]) for key in columns)] for name, summary in summaries.items()]
    notes = [admission_note(summary["uploads"]) for summary in summaries.values()]
    if any(notes):
        return [heading, *columns.values(), "note"], [[*row, note] for row, note in zip(rows, notes, strict=True)]
    return [heading, *columns.values()], rows


def summary_table(defense: str, summary: Mapping[str, Any]) -> str:
    """With a table of the triggers, where there are several."""
    tables = [render_table(*summary_rows({defense: summary}))]
    if triggers := summary["triggers"]:
        rows = [(name, t["start"], percent(t["asr"]), t["rounds_to_learn"] or "never") for name, t in triggers.items()]
        tables.append(render_table(["trigger", "from round", "attack success", "rounds to reach 80%"], rows))
    if summary["asr_new"] is not None:
        tables.append(f"Attack success before the first switch: {percent(summary['asr_first'])}")
    return "\n\n".join(tables)
