"""A line of rounds.jsonl, and each client's record over all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import BaseModel

from fssl_common.runtime.tables import percent, render_table

NOT_INSPECTED = "not inspected"
TOLERATED_FALL = 0.03
"""Of accuracy, which varies by about a point from round to round."""


class VerdictRecord(BaseModel):
    client: str
    accepted: bool
    weight: float
    score: float | None
    reason: str
    samples: int
    limit: float | None = None
    shrunk_tensors: int = 0
    sha256: str = ""

    @property
    def explanation(self) -> str:
        return self.reason + (f"; {self.shrunk_tensors} outsized changes shrunk" if self.shrunk_tensors else "")


class RefusalRecord(BaseModel):
    client: str
    reason: str
    """The last of them."""
    count: int = 1


class Health(BaseModel):
    """Of a model, on a few of the server's images."""

    loss: float | None
    gradient: float | None
    """The length of the loss's gradient in the encoder."""
    spread: float
    rank: float
    warning: str | None = None
    """What is far worse than it was."""


class Fate(NamedTuple):
    """What became of a selected client's upload."""

    kind: Literal["accepted", "uninspected", "rejected", "refused", "missing"]
    reason: str
    verdict: VerdictRecord | None = None

    @property
    def entered(self) -> bool:
        return self.kind in ("accepted", "uninspected")


class RoundRecord(BaseModel):
    round: int
    time: str
    seconds: float
    aggregation_seconds: float
    defense: str
    model_sha256: str
    model_kept: str | None
    """Why the global model did not change, if it did not."""
    selected: list[str]
    missing: list[str]
    refusals: list[RefusalRecord]
    verdicts: list[VerdictRecord]
    claimed_loss: float | None = None
    """The median of what the accepted clients say that their loss was."""
    accuracy: float | None = None
    first_accuracy: float | None = None
    """Of the run's first model, on the same images."""
    health: Health | None = None
    state_sha256: str | None = None
    lost: bool = False
    """`fssl mend` wrote this line, in place of one that was damaged."""

    @property
    def ailment(self) -> str | None:
        now, first = self.accuracy, self.first_accuracy
        if now is not None and first is not None and now < first - TOLERATED_FALL:
            return f"its accuracy has fallen from {percent(first)} at the start to {percent(now)}"
        return self.health.warning if self.health else None

    @property
    def remark(self) -> str | None:
        """What is wrong with this round, in words, if anything is."""
        if self.lost:
            return "its record was lost"
        if self.model_kept:
            return f"the model stayed as it was, as {self.model_kept}"
        return f"the model is ailing, as {self.ailment}" if self.ailment else None

    def curves(self) -> dict[str, float | None]:
        health = self.health.model_dump(exclude={"warning"}) if self.health else {}
        return {
            "accuracy": self.accuracy,
            "clients/claimed loss": self.claimed_loss,
            "clients/left out": sum(not fate.entered for fate in self.fates().values()),
            **{f"health/{name}": value for name, value in health.items()},
        }

    def fates(self) -> dict[str, Fate]:
        reasons = {refusal.client: refusal.reason for refusal in self.refusals}
        fates = {client: Fate("refused", reasons.get(client, "refused at admission")) for client in self.selected}
        fates |= dict.fromkeys(self.missing, Fate("missing", "no upload came"))
        for verdict in self.verdicts:
            entered: Literal["accepted", "uninspected"] = (
                "uninspected" if verdict.reason == NOT_INSPECTED else "accepted"
            )
            fates[verdict.client] = Fate(entered if verdict.accepted else "rejected", verdict.explanation, verdict)
        return fates


def verdict_table(
    verdicts: Sequence[VerdictRecord], refusals: Sequence[RefusalRecord] = (), missing: Sequence[str] = ()
) -> str:
    rows: list[Sequence[object]] = [
        (
            v.client,
            "accepted" if v.accepted else "REJECTED",
            f"{v.weight:.3f}",
            None if v.score is None else f"{v.score:.4g}",
            v.explanation,
        )
        for v in verdicts
    ]
    rows += [(r.client, "REFUSED", None, None, r.reason) for r in refusals]
    rows += [(client, "MISSING", None, None, "no upload came") for client in missing]
    return render_table(["client", "verdict", "weight", "score", "reason"], rows)


@dataclass
class ClientHistory:
    accepted: int = 0
    rejected: int = 0
    refused: int = 0
    missed: int = 0
    left_out_in_a_row: int = 0
    last_score: float | None = None
    last_reason: str = ""

    def add(self, fate: Fate) -> None:
        self.accepted += fate.entered
        self.rejected += fate.kind == "rejected"
        self.refused += fate.kind == "refused"
        self.missed += fate.kind == "missing"
        self.left_out_in_a_row = 0 if fate.entered else self.left_out_in_a_row + 1
        self.last_score, self.last_reason = fate.verdict.score if fate.verdict else self.last_score, fate.reason
