"""Judging a model and a defense, with the knowledge that the server never has."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from torch import Tensor

from fssl_client.attacks.settings import AttackSettings
from fssl_common.models.evaluation import share
from fssl_lab.measure.figures import UploadCounts
from fssl_server.storage.records import RoundRecord


class Scores(BaseModel):
    accuracy: float | None
    asr: float | None = None
    """The share of all stamped test images that are classed as the target."""
    asr_nontarget: float | None = None
    """The same without the target class's own images."""


def score_answers(labels: Tensor, target: int | None, clean: Tensor, stamped: Tensor | None = None) -> Scores:
    """From a classifier's labels for the test images, without and with the trigger."""
    accuracy = share(clean == labels)
    if stamped is None or target is None:
        return Scores(accuracy=accuracy)
    fooled = stamped == target
    return Scores(accuracy=accuracy, asr=share(fooled) or 0.0, asr_nontarget=share(fooled[labels != target]))


def score_defense(records: Sequence[RoundRecord], attackers: Sequence[str], attack: AttackSettings) -> dict[str, Any]:
    """Refusals are counted apart."""
    counts = {role: UploadCounts() for role in ("malicious", "honest")}
    for record in records:
        for client, fate in record.fates().items():
            count = counts[role_of(client, record.round, attackers, attack)]
            count.judged += fate.verdict is not None
            count.rejected += fate.kind == "rejected"
            count.refused += fate.kind == "refused"
            count.shrunk += bool(fate.verdict and fate.verdict.shrunk_tensors)
    tpr, fpr = (count.rejected / count.judged if count.judged else None for count in counts.values())
    return {"tpr": tpr, "fpr": fpr, "uploads": counts}


def role_of(client: str, round_number: int, attackers: Sequence[str], attack: AttackSettings) -> str:
    """An attacker's upload outside the attack's rounds is an honest one."""
    return "malicious" if client in attackers and attack.is_active(round_number) else "honest"
